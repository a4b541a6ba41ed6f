#include "cpu/prototypes.h"

#include "bindings/call.h"
#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

// A rounded table, as pyzsl/nn/_scan.py describes it.
struct Layout {
  explicit Layout(py::handle source)
      : kernels(prototype_kernels_for(source.attr("instruction_set").cast<std::string>())),
        metric(metric_named(source.attr("metric").cast<std::string>())),
        centre(Tensor(source.attr("centre"), "centre", 1, kAny).view<const float>()) {}

  Rounding rounding() const { return {kernels, metric, {centre.data, size_t(centre.columns)}}; }

  template <class T>
  View<T> panels(py::handle tensor, int64_t classes) const {
    const auto view = optional_view<T>(tensor, "panels", kAny, rounding().panel_size());
    if (view.rows * kernels.columns > classes ||
        (view.rows && centre.columns > kMostRoundedWidth)) {
      throw py::value_error("panels has the wrong shape");
    }
    return view;
  }

  const PrototypeKernels& kernels;
  Metric metric;
  View<const float> centre;
};

}  // namespace

void bind_prototypes(py::module_& m) {
  m.attr("MOST_ROUNDED_WIDTH") = kMostRoundedWidth;

  m.def("prototype_panel", [](py::handle source) {
    const Layout layout(source);
    return std::pair(layout.kernels.columns, layout.rounding().panel_size());
  });

  m.def("pack_prototypes", [](py::handle source, py::handle table, py::handle out, int threads) {
    const Layout layout(source);
    const auto rows = Tensor(table, "prototypes", kAny, layout.centre.columns).view<const float>();
    const auto panels = layout.panels<Word>(out, rows.rows);
    run(threads, [&](Team& team) { layout.rounding().pack(rows, panels, team); });
  });

  m.def("rank_prototypes", [](py::handle source, py::handle panels, py::handle catalogue,
                              py::handle x, py::handle candidates, double scale,
                              py::handle best_logits, py::handle best_classes,
                              py::handle normalizer, int threads) {
    const Layout layout(source);
    const int64_t width = layout.centre.columns;
    PrototypeSearch s{};
    s.x = Tensor(x, "x", kAny, width).view<const float>();
    s.prototypes =
        Tensor(catalogue.attr("attributes"), "prototypes", kAny, width).view<const float>();
    const int64_t classes = s.prototypes.rows;
    s.metric = layout.metric;
    s.scale = scale;
    s.seen = vector_of<const uint8_t>(catalogue.attr("seen"), "seen", classes);
    s.present = vector_of<const uint8_t>(catalogue.attr("present"), "present", classes);
    s.prior = optional_view<const float>(catalogue.attr("prior"), "prior", 1, classes).data;
    s.slots = slots_of(candidates, s.x.rows, classes);
    s.panels = layout.panels<const Word>(panels, classes);
    s.centre = layout.centre.data;
    const Ranking ranking = ranking_of(best_logits, best_classes, normalizer, s.x.rows);
    int64_t measured = 0;
    run(threads, [&](Team& team) { measured = rank_prototypes(s, layout.kernels, ranking, team); });
    return measured;
  });
}

}  // namespace pyzsl::cpu
