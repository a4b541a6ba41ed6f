#include "cpu/search.h"

#include "bindings/call.h"
#include "cpu/dispatch.h"
#include "cpu/screen.h"

namespace pyzsl::cpu {
namespace {

using Name = const std::string&;

Layer layer_of(const SearchKernels& kernels, py::handle weight, py::handle bias, int threads) {
  const auto rows = Tensor(weight, "weight", kAny, kAny).view<const float>();
  const float* biases = vector_of<const float>(bias, "bias", rows.rows);
  std::optional<Layer> layer;
  run(threads, [&](Team& team) { layer.emplace(kernels, rows, biases, team); });
  return std::move(*layer);
}

Step step_of(const SearchKernels& kernels, py::handle given, int threads) {
  using enum Step::Operation;
  using enum Step::Source;
  const auto name = given.attr("operation").cast<std::string>();
  Step step{activate, given.attr("width").cast<int64_t>()};
  step.parameter = given.attr("parameter").cast<float>();
  if (name == "linear") {
    step.operation = linear;
    step.layer.emplace(layer_of(kernels, given.attr("weight"), given.attr("values"), threads));
  } else if (name == "normalize") {
    step.operation = normalize;
  } else if (name == "load" || name == "add" || name == "multiply") {
    const auto source = given.attr("source").cast<std::string>();
    step.operation = name == "load" ? load : name == "add" ? add : multiply;
    step.source = source == "sample" ? sample : source == "class" ? klass : constant;
    step.start = given.attr("start").cast<int64_t>();
    if (step.source == constant) {
      const float* values = vector_of<const float>(given.attr("values"), "values", step.width);
      step.values.assign(values, values + std::max<int64_t>(step.width, 0));
    }
  } else {
    step.activation = activation_named(name);
  }
  return step;
}

Network network_of(Name set, Name precision, const py::sequence& given, py::handle head,
                   Name activation, int threads) {
  const SearchKernels& kernels = search_kernels_for(set, precision);
  std::vector<Step> steps;
  for (const py::handle step : given) steps.push_back(step_of(kernels, step, threads));
  std::optional<Layer> last;
  if (!head.is_none()) {
    last.emplace(layer_of(kernels, head.attr("weight"), head.attr("bias"), threads));
  }
  return {kernels, std::move(steps), std::move(last), activation_named(activation)};
}

Search search_of(py::handle source, const Network& network) {
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return Tensor(source.attr(name), name, rows, columns);
  };
  Search s{};
  s.x = field("x", kAny, network.outputs()).view<const float>();
  s.class_terms = field("class_terms", kAny, kAny).view<const float>();
  const int64_t samples = s.x.rows, classes = s.class_terms.rows;
  s.sample_terms = field("sample_terms", samples, kAny).view<const float>();
  if (s.sample_terms.columns < network.reach(Step::Source::sample) ||
      s.class_terms.columns < network.reach(Step::Source::klass)) {
    throw py::value_error("the terms have fewer columns than the plan reads");
  }
  s.seen = field("seen", 1, classes).view<const uint8_t>().data;
  s.scale = source.attr("scale").cast<float>();
  s.metric = metric_named(source.attr("metric").cast<std::string>());
  s.prior = optional_view<const float>(source.attr("prior"), "prior", 1, classes).data;
  s.present = optional_view<const uint8_t>(source.attr("present"), "present", 1, classes).data;
  s.first = slots_of(source.attr("first"), samples, source.attr("first").is_none() ? 0 : classes);
  s.rest = slots_of(source.attr("rest"), samples, classes);
  s.floor = optional_view<const float>(source.attr("floor"), "floor", 2, samples);
  return s;
}

std::optional<Sieve> sieve_of(py::handle source, int64_t samples, const Network& network) {
  if (source.is_none()) return std::nullopt;
  if (!network.leaky_sum()) throw py::value_error("a sieve is for two layers around a leaky ReLU");
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return Tensor(source.attr(name), name, rows, columns).view<const float>();
  };
  return Sieve{field("weights", samples, network.hidden() * kSieveDirections),
               field("offsets", samples, kSieveDirections),
               source.attr("error_per_length").cast<float>(), source.attr("error").cast<float>()};
}

Screen screen_of(py::handle source, py::handle sieve, const Search& s, const Network& network) {
  const Network& rough = source.attr("network").attr("packed").cast<const Network&>();
  Screen screen{rough, source.attr("error_per_step").cast<std::vector<float>>(),
                source.attr("error").cast<float>(), sieve_of(sieve, s.x.rows, network)};
  const auto layers =
      1 + std::ranges::count(rough.steps(), Step::Operation::linear, &Step::operation);
  const auto errors = std::ssize(screen.error_per_step);
  const auto reads_more = [&](Step::Source of) { return rough.reach(of) > network.reach(of); };
  const bool fits_body = errors == layers && !reads_more(Step::Source::sample) &&
                         !reads_more(Step::Source::klass) && !network.leaky_sum();
  if (!network.head() || !rough.head() || rough.outputs() != network.outputs() ||
      rough.hidden() != network.hidden() || (errors != 1 && !fits_body)) {
    throw py::value_error("the screen does not fit the network");
  }
  if (s.metric != Metric::sqeuclidean || s.rest.candidates) {
    throw py::value_error("a screen is for all classes under the squared distance");
  }
  return screen;
}

}  // namespace

void bind_search(py::module_& m) {
  py::class_<Network>(m, "Network").def(py::init(&network_of));

  m.def("search", [](const Network& network, py::handle source, py::handle best_logits,
                     py::handle best_classes, int threads) {
    const Search s = search_of(source, network);
    const Ranking ranking = ranking_of(best_logits, best_classes, py::none(), s.x.rows);
    run(threads, [&](Team& team) { search(s, network, ranking, team); });
  });

  m.def("screened_search",
        [](const Network& network, py::handle source, py::handle given, py::handle sieve,
           py::handle best_logits, py::handle best_classes, int threads) {
          const Search s = search_of(source, network);
          const Screen screen = screen_of(given, sieve, s, network);
          const Ranking ranking = ranking_of(best_logits, best_classes, py::none(), s.x.rows);
          run(threads, [&](Team& team) { screened_search(s, network, screen, ranking, team); });
        });

  m.attr("MOST_INT16_WIDTH") = kMostInt16Width;
  m.attr("SIEVE_DIRECTIONS") = kSieveDirections;
  m.def("has_int16", [] { return has_int16(instruction_set()); });
  m.def("round_to_int16", [](py::handle weight, py::handle out) {
    const auto rows = Tensor(weight, "weight", kAny, kAny).view<const float>();
    round_weight(search_kernels_for(instruction_set(), "int16"), rows,
                 Tensor(out, "out", rows.rows, rows.columns).view<float>());
  });
}

}  // namespace pyzsl::cpu
