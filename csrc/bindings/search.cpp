#include "cpu/search.h"

#include "bindings/call.h"
#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

Search search_of(py::handle source) {
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return Tensor(source.attr(name), name, rows, columns);
  };
  Search s{};
  s.class_hidden = field("class_hidden", kAny, kAny).matrix();
  s.x = field("x", kAny, kAny).view<const float>();
  const int64_t samples = s.x.rows, classes = s.class_hidden.rows;
  s.sample_hidden = field("sample_hidden", samples, s.class_hidden.columns).view<const float>();
  s.seen = field("seen", 1, classes).view<const uint8_t>().data;
  s.present = optional_view<const uint8_t>(source.attr("present"), "present", 1, classes).data;
  s.first = slots_of(source.attr("first"), samples, source.attr("first").is_none() ? 0 : classes);
  s.rest = slots_of(source.attr("rest"), samples, classes);
  s.floor = optional_view<const float>(source.attr("floor"), "floor", 2, samples);
  s.activation = activation_named(source.attr("activation").cast<std::string>());
  s.negative_slope = source.attr("negative_slope").cast<float>();
  s.scale = source.attr("scale").cast<float>();
  return s;
}

}  // namespace

void bind_search(py::module_& m) {
  using Name = const std::string&;

  m.def("panels_size", [](Name set, Name precision, int64_t outputs, int64_t hidden) {
    return Panels(search_kernels_for(set, precision), outputs, hidden).size();
  });

  m.def("pack_panels", [](Name set, Name precision, py::handle weight, py::handle bias,
                          py::handle out, int threads) {
    const auto rows = Tensor(weight, "weight", kAny, kAny).view<const float>();
    const Panels panels(search_kernels_for(set, precision), rows.rows, rows.columns);
    const float* biases = vector_of<const float>(bias, "bias", rows.rows);
    Word* words = vector_of<Word>(out, "out", panels.size());
    run(threads, [&](Team& team) { panels.pack(rows, biases, words, team); });
  });

  m.def("search", [](Name set, Name precision, py::handle packed, py::handle source,
                     py::handle best_logits, py::handle best_classes, int threads) {
    Search s = search_of(source);
    const Panels panels(search_kernels_for(set, precision), s.x.columns, s.class_hidden.columns);
    s.packed = vector_of<const Word>(packed, "packed", panels.size());
    const Ranking ranking = ranking_of(best_logits, best_classes, py::none(), s.x.rows);
    run(threads, [&](Team& team) { search(s, panels, ranking, team); });
  });
}

}  // namespace pyzsl::cpu
