#include "cpu/shortlist.h"

#include <pybind11/numpy.h>

#include "bindings/call.h"
#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

using Name = const std::string&;

void require(bool holds, const char* fault) {
  if (!holds) throw py::value_error(fault);
}

View<const float> floats(py::handle source, const char* name, int64_t rows, int64_t columns) {
  return Tensor(source.attr(name), name, rows, columns).view<const float>();
}

Segment segment_of(Name set, Name precision, py::handle rows, int64_t components, int threads) {
  const auto view = Tensor(rows, "rows", kAny, kAny).view<const float>();
  require(components >= 0 && components < view.columns, "rows lacks components or lengths");
  std::optional<Segment> made;
  run(threads, [&](Team& team) {
    made.emplace(search_kernels_for(set, precision), view, components, team);
  });
  return std::move(*made);
}

Cells cells_of(Name set, Name precision, py::handle source, int64_t components, int threads) {
  Partition given{};
  given.rows = floats(source, "rows", kAny, kAny);
  given.middles = floats(source, "middles", kAny, given.rows.columns);
  require(components >= 0 && components < given.rows.columns, "rows lacks components or lengths");
  const size_t cells = given.middles.rows, classes = given.rows.rows;
  given.radii = vector_of<const float>(source.attr("radii"), "radii", cells);
  given.classes = {vector_of<const int64_t>(source.attr("classes"), "classes", classes), classes};
  given.starts = {vector_of<const int64_t>(source.attr("starts"), "starts", cells + 1), cells + 1};
  require(std::ranges::all_of(given.classes, [&](size_t klass) { return klass < classes; }),
          "classes is out of range");
  require(given.starts.front() == 0 && given.starts.back() == given.rows.rows &&
              std::ranges::adjacent_find(given.starts, std::greater_equal()) == given.starts.end(),
          "starts does not rise through the classes");
  std::optional<Cells> made;
  run(threads, [&](Team& team) {
    made.emplace(search_kernels_for(set, precision), given, components, team);
  });
  return std::move(*made);
}

Roster roster_of(const Cells& cells, py::handle seen, py::handle offsets) {
  const int64_t classes = std::ssize(cells.classes);
  return {cells, vector_of<const uint8_t>(seen, "seen", classes),
          optional_view<const float>(offsets, "offsets", 1, classes).data};
}

Queries queries_of(const Network& network, py::handle source, Name metric, int threads) {
  require(!network.kernels().integers, "the network is of integers");
  Components own;
  own.centres = floats(source, "centres", kAny, kAny);
  own.basis = floats(source, "basis", kAny, kAny);
  own.anchored = floats(source, "anchored", own.centres.rows, network.outputs());
  own.anchors = floats(source, "anchors", kAny, kAny);
  require(own.centres.rows > 0 && own.basis.rows % own.centres.rows == 0,
          "basis has the wrong shape");
  require(own.basis.columns == network.outputs() + own.basis.rows / own.centres.rows,
          "basis has the wrong width");
  require(own.anchors.columns >= network.reach(Step::Source::klass), "anchors has too few columns");
  std::optional<Queries> made;
  run(threads, [&](Team& team) { made.emplace(network, own, metric_named(metric), team); });
  return std::move(*made);
}

Shortlist shortlist_of(py::handle source) {
  Shortlist s{};
  s.queries = source.attr("queries").cast<const Queries*>();
  const Network& network = s.queries->network();
  s.roster = source.attr("roster").cast<const Roster*>();
  int64_t classes = s.roster ? std::ssize(s.roster->seen) : 0;
  for (const py::handle each : source.attr("segments")) {
    classes += s.segments.emplace_back(each.cast<const Segment*>())->classes();
  }
  std::vector<const Segment*> scanned = s.segments;
  if (s.roster) scanned.push_back(&s.roster->cells.middles);
  for (const Segment* segment : scanned) {
    require(&segment->kernels() == &scanned.front()->kernels() &&
                segment->components() == s.queries->components() &&
                segment->centres() == s.queries->centres(),
            "a segment does not fit the queries");
  }
  require(!scanned.empty(), "there is no segment");
  s.rough = source.attr("rough").cast<const Network*>();
  s.fine = source.attr("fine").cast<const Network*>();
  for (const Network* other : {s.rough, s.fine}) {
    require(!other || (other->outputs() == network.outputs() &&
                       other->reach(Step::Source::sample) == network.reach(Step::Source::sample) &&
                       other->reach(Step::Source::klass) == network.reach(Step::Source::klass)),
            "the networks are not of one plan");
  }
  s.rows = floats(source, "rows", classes, s.queries->components() + s.queries->centres());
  s.class_terms = floats(source, "class_terms", classes, kAny);
  require(s.class_terms.columns >= network.reach(Step::Source::klass),
          "class_terms has too few columns");
  s.order = optional_view<const int64_t>(source.attr("order"), "order", 1, network.outputs()).data;
  for (int64_t d = 0; s.order && d < network.outputs(); ++d) {
    require(s.order[d] >= 0 && s.order[d] < network.outputs(), "order is out of range");
  }
  s.latent_weight = optional_view<const float>(source.attr("latent_weight"), "latent_weight",
                                               s.queries->latents(), kAny);
  if (s.latent_weight.data) {
    s.latent_bias =
        vector_of<const double>(source.attr("latent_bias"), "latent_bias", s.latent_weight.columns);
  }
  s.seen = vector_of<const uint8_t>(source.attr("seen"), "seen", classes);
  s.prior = optional_view<const float>(source.attr("prior"), "prior", 1, classes).data;
  s.offsets = optional_view<const float>(source.attr("offsets"), "offsets", 1, classes).data;
  s.far = optional_view<const uint8_t>(source.attr("far"), "far", 1, classes).data;
  return s;
}

// A call is short, so its arguments and results are NumPy arrays, which are read without Python.
using Array = py::array_t<float, py::array::c_style>;

View<const float> view_of(const Array& array, int64_t rows, int64_t least, int64_t most) {
  require(array.ndim() == 2 && (rows == kAny || array.shape(0) == rows) &&
              array.shape(1) >= least && array.shape(1) <= most,
          "an array has the wrong shape");
  return {array.data(), array.shape(0), array.shape(1), array.shape(1)};
}

py::tuple answer(const Shortlist& s, const Array& x, const Array& z,
                 const std::optional<Array>& terms, int64_t k, float scale, float margin,
                 std::array<int64_t, 2> sizes, std::array<float, 4> rule, float cell_reach,
                 int threads) {
  const Network& network = s.queries->network();
  const int64_t reach = network.reach(Step::Source::sample);
  require(k >= 1 && sizes[0] >= 0 && sizes[1] >= 0, "k or a size is too small");
  ShortlistCall call{view_of(x, kAny, network.outputs(), network.outputs()),
                     {},
                     {},
                     k,
                     scale,
                     margin,
                     {sizes[1], sizes[0]},
                     rule[0],
                     rule[1],
                     rule[2],
                     rule[3],
                     cell_reach};
  const int64_t samples = call.x.rows;
  call.z = view_of(z, samples, s.queries->latents(), s.queries->latents());
  if (terms) call.sample_terms = view_of(*terms, samples, reach, INT64_MAX);
  require(s.latent_weight.data ? s.latent_weight.columns >= reach : terms.has_value(),
          "the samples' terms are missing");

  py::array_t<float> seen_logits({samples, k}), unseen_logits({samples, k}), log_odds(samples);
  py::array_t<float> work({samples, int64_t{5}});
  py::array_t<int64_t> seen_classes({samples, k}), unseen_classes({samples, k}), label(samples);
  py::array_t<bool> is_seen(samples), unresolved(samples);
  const auto rows = [&]<class T>(py::array_t<T>& array) {
    return View<T>{array.mutable_data(), samples, array.shape(1), array.shape(1)};
  };
  const Answers out{{rows(unseen_logits), rows(seen_logits)},
                    {rows(unseen_classes), rows(seen_classes)},
                    label.mutable_data(),
                    is_seen.mutable_data(),
                    unresolved.mutable_data(),
                    log_odds.mutable_data(),
                    rows(work)};
  run(threads, [&](Team& team) { gate_by_shortlist(s, call, out, team); });
  const bool any =
      std::find(out.unresolved, out.unresolved + samples, true) != out.unresolved + samples;
  return py::make_tuple(py::make_tuple(label, is_seen, log_odds, seen_classes, seen_logits,
                                       unseen_classes, unseen_logits),
                        any ? py::object(unresolved) : py::none(), work);
}

}  // namespace

// Each object keeps alive the arguments whose memory it reads.
void bind_shortlist(py::module_& m) {
  py::class_<Segment>(m, "Segment").def(py::init(&segment_of));
  py::class_<Cells>(m, "Cells").def(py::init(&cells_of));
  py::class_<Roster>(m, "Roster").def(py::init(&roster_of), py::keep_alive<1, 2>());
  py::class_<Queries>(m, "Queries")
      .def(py::init(&queries_of), py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<Shortlist>(m, "Shortlist")
      .def(py::init(&shortlist_of), py::keep_alive<1, 2>())
      .def("answer", &answer);
}

}  // namespace pyzsl::cpu
