// Checks every operation of cpu/ops.h on every instruction set that this CPU runs, without Python,
// so that it can run under sanitizers and emulators. Prints one line for each set.
#include <cstdio>
#include <functional>
#include <map>
#include <string>

#include "cpu/dispatch.h"
#include "cpu/screen.h"
#include "plans.h"
#include "prototypes.h"
#include "reference.h"

namespace pyzsl::test {
namespace {

constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::bfloat16, Dtype::float16};
constexpr Activation kActivations[] = {Activation::sigmoid, Activation::identity, Activation::relu};

struct Tally {
  int64_t checks = 0, failures = 0;
};

std::map<std::string, Tally> tallies;
std::string context;

// Runs `body` on each instruction set, with one thread and with three.
void everywhere(const std::string& name, const std::function<void(cpu::Team&)>& body) {
  for (const std::string& set : cpu::instruction_sets()) {
    cpu::set_instruction_set(set);
    for (const int threads : {1, 3}) {
      context = name + ", " + set + ", " + std::to_string(threads) + " threads";
      cpu::Team team(threads);
      body(team);
    }
  }
}

template <class T>
void check(const std::string& name, const Table<T>& found, const Table<Expected>& expected) {
  Tally& tally = tallies[cpu::instruction_set()];
  ++tally.checks;
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t column = 0; column < expected.columns; ++column) {
      const double value = found[row][column];
      const auto [answer, slack] = expected[row][column];
      if (value == answer || std::abs(value - answer) <= slack) continue;
      if (std::isnan(value) && std::isnan(answer)) continue;
      std::fprintf(stderr, "%s: %s[%ld, %ld] is %.9g, not %.9g +- %.2g\n", context.c_str(),
                   name.c_str(), long(row), long(column), value, answer, slack);
      ++tally.failures;
      return;
    }
  }
}

Table<Expected> exactly(const Table<float>& values) {
  Table<Expected> out(values.rows, values.columns);
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t column = 0; column < out.columns; ++column) {
      out[row][column].value = values[row][column];
    }
  }
  return out;
}

void check_ranking(const Lists& expected, bool normalize,
                   const std::function<void(const cpu::Ranking&)>& rank) {
  const int64_t samples = expected.normalizer.columns, k = expected.logits.columns;
  const Table<float> logits(2 * samples, k, 0, 7), peak(1, samples), log_sum(1, samples);
  const Table<int64_t> classes(2 * samples, k, 0, 7);
  cpu::Ranking out{logits.view(), classes.view(), {}};
  if (normalize) out.normalizer = {peak[0], log_sum[0]};
  rank(out);
  check("best logits", logits, expected.logits);
  check("best classes", classes, expected.classes);
  if (!normalize) return;
  const Table<double> normalizer(1, samples);
  for (int64_t b = 0; b < samples; ++b) normalizer[0][b] = double{peak[0][b]} + log_sum[0][b];
  check("normalizer", normalizer, expected.normalizer);
}

// The gradients of one backward pass. Kernels that multiply in bfloat16 are allowed more error.
class ExpectedGradients {
 public:
  ExpectedGradients(const Example& example, const Table<Expected>& grad)
      : example_(example), grad_(grad) {}

  // Bit i of `wanted` asks for gradient i.
  void check_pass(const std::string& name, int wanted,
                  const std::function<void(const cpu::Gradients&)>& backward) {
    const bool rounds = cpu::kernels_for(example_.spec.weight).per_word == 2;
    auto& expected = cache_[rounds];
    if (!expected) expected.emplace(gradients(example_, grad_, rounds ? 0x1p-8 : 0));
    std::vector<Table<float>> found;
    View<float> views[5];
    for (int i = 0; i < 5; ++i) {
      found.emplace_back((*expected)[i].rows, (*expected)[i].columns, example_.gap);
      if (wanted >> i & 1) views[i] = found[i].view();
    }
    backward({views[0], views[1], views[2], views[3], views[4]});
    for (int i = 0; i < 5; ++i) {
      if (wanted >> i & 1) check(name + " gradient " + std::to_string(i), found[i], (*expected)[i]);
    }
  }

 private:
  const Example& example_;
  const Table<Expected>& grad_;
  std::optional<std::array<Table<Expected>, 5>> cache_[2];
};

std::string describe(const Spec& s) {
  char text[200];
  std::snprintf(text, sizeof text, "B %ld C %ld H %ld D %ld M %ld, activation %d, dtypes %d %d",
                long(s.samples), long(s.classes), long(s.hidden), long(s.outputs),
                long(s.candidates), int(s.activation), int(s.weight), int(s.class_hidden));
  return text;
}

// With room for every class nothing is pruned, and the logits are held to the reference. With
// less, the lists must be the heads of those to the bit, whichever classes are tried first.
void check_search(const Example& e, const Table<Expected>& distance, const std::string& precision,
                  int64_t k, cpu::Team& team) {
  const cpu::Problem p = e.problem();
  const int64_t samples = e.spec.samples, all = std::max<int64_t>(e.slots, 1);
  const cpu::SearchKernels& kernels = cpu::search_kernels_for(cpu::instruction_set(), precision);
  const cpu::Network network(kernels, leaky_sum(e.spec.hidden, p.negative_slope),
                             cpu::Layer(kernels, e.weight.values.input(), p.bias, team),
                             p.activation);
  cpu::Search search{p.x, p.sample_hidden, e.class_hidden.values.input(), e.seen[0]};
  search.rest = p.slots;

  const Table<float> listed(2 * samples, all), by_class(samples, e.spec.classes, 0, -INFINITY);
  const Table<int64_t> classes(2 * samples, all);
  cpu::search(search, network, {listed.view(), classes.view(), {}}, team);
  for (int64_t row = 0; row < 2 * samples; ++row) {
    for (int64_t i = 0; i < all && classes[row][i] >= 0; ++i) {
      by_class[row % samples][classes[row][i]] = listed[row][i];
    }
  }
  const Table<float> logits(samples, e.slots, 0, -INFINITY);
  const Table<Expected> expected(samples, e.slots);
  for (int64_t b = 0; b < samples; ++b) {
    for (int64_t m = 0; m < e.slots; ++m) {
      if (e.classes[b][m] >= 0) logits[b][m] = by_class[b][e.classes[b][m]];
      const auto [value, slack] = distance[b][m];
      const bool rough = precision == "int8" && std::isfinite(value);
      expected[b][m] = {-value, slack + (rough ? 0.1 * std::sqrt(value) + 0.002 : 0)};
    }
  }
  check(precision + " search", logits, expected);

  const int64_t first = std::min(2 * k, e.slots);
  search.first = {samples, first,
                  View<const int64_t>{e.classes[0], samples, first, e.classes.stride}};
  if (p.slots.candidates) {
    const int64_t rest = e.slots - first;
    search.rest = {samples, rest,
                   View<const int64_t>{e.classes[0] + first, samples, rest, e.classes.stride}};
  }
  check_ranking(ranking(logits, p.slots, e.seen[0], k), false,
                [&](const cpu::Ranking& out) { cpu::search(search, network, out, team); });
  if (p.slots.candidates) return;

  // A screen changes nothing. Rounding to int16 moves the outputs by under this many steps.
  const bool rounds = precision == "float32" && cpu::has_int16(cpu::instruction_set());
  const View<const float> weight = e.weight.values.input();
  double squares = 0;
  for (int64_t i = 0; i < weight.rows; ++i) {
    for (int64_t j = 0; j < weight.columns; ++j) squares += weight[i][j] * weight[i][j];
  }
  const float per_step = rounds ? std::sqrt(squares) * (2 * std::sqrt(weight.columns) + 1) : 0;
  const cpu::SearchKernels& rough =
      rounds ? cpu::search_kernels_for(cpu::instruction_set(), "int16") : kernels;
  const cpu::Network screen(rough, leaky_sum(e.spec.hidden, p.negative_slope),
                            cpu::Layer(rough, weight, p.bias, team), p.activation);
  check_ranking(ranking(logits, p.slots, e.seen[0], k), false, [&](const cpu::Ranking& out) {
    cpu::screened_search(search, network, {screen, {per_step}, 1e-4f}, out, team);
  });
}

// Every kind of step, with priors. Pruning must leave the heads of the full lists, to the bit.
void test_plan(const PlanExample& e) {
  const int64_t samples = e.x.rows, classes = e.class_terms.rows;
  const cpu::Slots all{samples, classes};
  everywhere("a plan of width " + std::to_string(e.width), [&](cpu::Team& team) {
    for (const auto& [precision, slack] :
         {std::pair{"float32", 1e-4}, {"bfloat16", 0.03}, {"int8", 0.06}}) {
      const cpu::Network network =
          e.network(cpu::search_kernels_for(cpu::instruction_set(), precision), team);
      const cpu::Search search{e.x.input(),
                               e.sample_terms.input(),
                               e.class_terms.input(),
                               e.seen[0],
                               1,
                               e.metric,
                               e.prior[0],
                               nullptr,
                               {},
                               all};
      const Table<float> listed(2 * samples, classes), logits(samples, classes, 0, NAN);
      const Table<int64_t> found(2 * samples, classes);
      cpu::search(search, network, {listed.view(), found.view(), {}}, team);
      const Table<Expected> expected(samples, classes);
      for (int64_t row = 0; row < 2 * samples; ++row) {
        for (int64_t i = 0; i < classes && found[row][i] >= 0; ++i) {
          logits[row % samples][found[row][i]] = listed[row][i];
        }
      }
      for (int64_t b = 0; b < samples; ++b) {
        for (int64_t c = 0; c < classes; ++c) {
          expected[b][c] = {e.logits[b][c], slack * (1 + std::abs(e.logits[b][c]))};
        }
      }
      check(std::string(precision) + " plan", logits, expected);
      check_ranking(ranking(logits, all, e.seen[0], 2), false,
                    [&](const cpu::Ranking& out) { cpu::search(search, network, out, team); });
    }
  });
}

void test_generating_operations(const Spec& spec, Random& random) {
  const Example e(spec, random);
  const cpu::Problem problem = e.problem();
  const Table<Expected> distance = distances(e), grad_distance = exactly(e.grad_distance.values);
  const Loss loss = cross_entropy(e, distance);
  ExpectedGradients of_distance(e, grad_distance), of_loss(e, loss.grad_distance);
  const int64_t k = between(random, 1, 12);
  const int some = between(random, 1, 30);

  everywhere(describe(spec), [&](cpu::Team& team) {
    const bool alone = team.size() == 1;
    const Table<float> found(spec.samples, e.slots, e.gap, NAN);
    cpu::distance(problem, found.view(), team);
    check("distance", found, distance);
    of_distance.check_pass("distance", alone ? 31 : some, [&](const cpu::Gradients& out) {
      cpu::distance_backward(problem, e.grad_distance.values.input(), out, team);
    });

    const Table<cpu::Word> words(1, cpu::packed_size(problem.weight), 0, 0xffffffff);
    cpu::pack_weight(problem.weight, {words[0], size_t(words.columns)}, team);
    cpu::Problem packed = problem;
    packed.packed = {words[0], size_t(words.columns)};

    // A distance is the same to the bit in every operation, packed or not, so the lists are exact.
    const Table<float> logits(spec.samples, e.slots);
    for (int64_t b = 0; b < spec.samples; ++b) {
      for (int64_t m = 0; m < e.slots; ++m) logits[b][m] = found[b][m] * -loss.scale;
    }
    check_ranking(ranking(logits, problem.slots, e.seen[0], k), alone == (k % 2 == 0),
                  [&](const cpu::Ranking& out) {
                    cpu::rank_counterfactuals(packed, e.seen[0], loss.scale, out, team);
                  });

    if (spec.hidden_activation == Activation::leaky_relu && spec.metric == Metric::sqeuclidean) {
      check_search(e, distance, spec.weight == Dtype::bfloat16 ? "bfloat16" : "float32", k, team);
      if (spec.weight == Dtype::float16) check_search(e, distance, "int8", k, team);
    }

    if (e.slots == 0) return;  // there is no target
    const Table<float> losses(1, spec.samples, 0, NAN), parts(2, spec.samples, 0, NAN);
    cpu::loss(problem, e.target[0], loss.scale, losses[0], {parts[0], parts[1]}, team);
    check("loss", losses, loss.values);
    of_loss.check_pass("loss", alone ? some : 31, [&](const cpu::Gradients& out) {
      cpu::loss_backward(packed, e.target[0], loss.scale, {parts[0], parts[1]},
                         e.grad_loss.values[0], out, team);
    });
  });
}

void test_shapes(Random& random) {
  constexpr int64_t kAll = -1;
  // Samples, classes, hidden units, outputs and candidates. Each runs with every type of weight.
  constexpr int64_t kShapes[][5] = {
      {1, 1, 1, 1, kAll},    {2, 3, 64, 64, kAll},  // no remainder in any vector
      {1, 5, 1031, 7, kAll},                        // several blocks of depth
      {1, 5, 9, 1031, kAll},  // several blocks of outputs, which are the backward pass's depth
      {19, 59, 5, 3, kAll},   // several tiles and groups of samples
      {35, 120, 3, 2, 97},    // several waves of the backward pass
      {0, 3, 5, 7, kAll},    {3, 0, 5, 7, kAll},   {3, 4, 0, 7, kAll},
      {3, 4, 5, 0, kAll},    {3, 4, 5, 7, 0},
  };
  int turn = 0;
  const auto test = [&](const int64_t (&s)[5], Dtype weight) {
    const Activation activation = kActivations[between(random, 0, 2)];
    test_generating_operations(
        {s[0], s[1], s[2], s[3], s[4], activation, weight, kDtypes[turn++ / 2 % 3]}, random);
  };
  for (const auto& shape : kShapes) {
    for (const Dtype weight : kDtypes) test(shape, weight);
  }
  test({1, 2, 1027, 259, kAll}, Dtype::bfloat16);  // packed blocks in both directions
  test({2, 400, 20, 70, kAll}, Dtype::float16);    // classes to prune, over several panels
  test({1, 66001, 1, 1, kAll}, Dtype::float32);    // lanes, and several waves of the forward pass
  for (int i = 0; i < 36; ++i) {
    test({between(random, 1, 5), between(random, 1, 9), between(random, 1, 70),
          between(random, 1, 70), i % 2 ? kAll : between(random, 1, 7)},
         kDtypes[i % 3]);
  }
}

void test_hidden_activations_and_metrics(Random& random) {
  using A = Activation;
  constexpr Dtype kWide = Dtype::float32, kBrain = Dtype::bfloat16, kHalf = Dtype::float16;
  constexpr Spec kSpecs[] = {
      {2, 3, 19, 531, -1, A::sigmoid, kWide, kWide, A::gelu, Metric::cosine},
      {2, 5, 531, 21, 3, A::tanh, kHalf, kBrain, A::silu, Metric::cosine},
      {3, 4, 37, 21, -1, A::identity, kBrain, kHalf, A::identity, Metric::cosine},
      {3, 4, 35, 19, 5, A::relu, kBrain, kWide, A::relu, Metric::dot},
      {3, 4, 7, 33, -1, A::tanh, kWide, kHalf, A::sigmoid, Metric::dot},
      {3, 4, 32, 32, -1, A::sigmoid, kWide, kBrain, A::gelu_tanh, Metric::dot},
      {3, 4, 17, 5, 2, A::tanh, kHalf, kWide, A::elu, Metric::sqeuclidean},
      {3, 4, 5, 17, -1, A::identity, kWide, kWide, A::tanh, Metric::sqeuclidean},
      {3, 4, 5, 0, -1, A::identity, kWide, kWide, A::gelu, Metric::cosine},
  };
  for (const Spec& spec : kSpecs) test_generating_operations(spec, random);
}

// To a few roundings of the result, or of 1 in the left tail, from tiny inputs to huge ones.
void test_activation(Activation activation) {
  constexpr int kCount = 2001;
  const Table<float> zeros(1, kCount), ones(1, kCount, 0, 1), inputs(1, kCount);
  const Table<Expected> values(1, kCount), slopes(1, kCount);
  for (int i = 0; i < kCount; ++i) {
    const double size = i < 800 ? std::pow(10, i / 16.0 - 20) : (i - 800) / 128.0;
    const double x = inputs[0][i] = i % 2 ? size : -size, y = activated(activation, x);
    values[0][i] = {y, 4e-7 * (x < -1 ? std::max(std::abs(y), 0.5) : std::abs(y))};
    slopes[0][i] = {slope_of(activation, x), 6e-7};
  }
  everywhere("activation " + std::to_string(int(activation)), [&](cpu::Team&) {
    const cpu::Kernels& kernels = cpu::kernels_for(Dtype::float32);
    const Run run{inputs[0], Dtype::float32};
    const Table<float> found(1, kCount), gradient(1, kCount);
    kernels.hidden(zeros[0], run, kCount, {activation, kParameter}, found[0]);
    check("value", found, values);
    kernels.hidden_backward(ones[0], zeros[0], run, kCount, {activation, kParameter}, gradient[0],
                            nullptr);
    check("slope", gradient, slopes);
    const Table<float> spoiled(1, 1, 0, NAN);
    kernels.hidden(spoiled[0], run, 1, {activation, kParameter}, spoiled[0]);
    check("NaN", spoiled, {1, 1, 0, {NAN}});
  });
}

void test_rank_logits(const std::string& name, const Input& logits, int64_t k, Random& random) {
  const cpu::Slots all{logits.values.rows, logits.values.columns};
  const Table<uint8_t> seen(1, all.count);
  for (int64_t c = 0; c < all.count; ++c) seen[0][c] = between(random, 0, 1);
  const Lists expected = ranking(logits.values, all, seen[0], k);
  everywhere(name, [&](cpu::Team& team) {
    for (const bool normalize : {false, true}) {
      check_ranking(expected, normalize, [&](const cpu::Ranking& out) {
        cpu::rank_logits(logits.matrix(), seen[0], out, team);
      });
    }
  });
}

void test_logits_with_ties_absent_classes_and_nan(Dtype dtype, Random& random) {
  constexpr int64_t kShapes[][3] = {{0, 5, 2},     {2, 0, 2},      {3, 1, 1},
                                    {5, 37, 40},   {40, 67, 3},    {3, 2051, 10},
                                    {1, 12301, 7}, {2, 8209, 300}, {4, 700, 17}};
  for (const auto& [samples, classes, k] : kShapes) {
    Input logits(samples, classes, classes ? 5 : 0, dtype);
    for (int64_t b = 0; b < samples; ++b) {
      for (int64_t c = 0; c < classes; ++c) {
        logits.set(b, c, between(random, 0, 4) ? between(random, -200, 200) / 8.0f : -INFINITY);
      }
      if (b % 3 == 1 && classes) logits.set(b, between(random, classes / 2, classes - 1), NAN);
    }
    test_rank_logits(std::to_string(classes) + " logits", logits, k, random);
  }
}

void test_every_narrow_logit(Dtype dtype, Random& random) {
  Input logits(2048, 32, 0, dtype);
  for (int bits = 0; bits < 1 << 16; ++bits) logits.set_bits(bits / 32, bits % 32, bits);
  test_rank_logits("every 16-bit number", logits, 32, random);
}

// The lists seldom show a bound that is a little too low, so the first sample's are checked too.
void check_bounds(const PrototypeExample& e, Metric metric, const cpu::PrototypeKernels& kernels,
                  const cpu::Rounding& rounding, const Table<cpu::Word>& panels) {
  const int64_t width = e.x.columns, columns = kernels.columns;
  const Table<double> wide(2, width);
  const Table<cpu::Word> words(1, rounding.depth());
  cpu::widen_for(metric, {e.x[0], size_t(width)}, wide[0]);
  const cpu::RoundedSample sample = rounding.sample(wide[0], e.kScale, wide[1], words[0]);
  const cpu::RoundedSample* samples[] = {&sample};
  const Table<float> bounds(panels.rows, columns), logits(panels.rows, columns);
  for (int64_t i = 0; i < panels.rows; ++i) {
    const std::vector<double> priors(e.prior[0] + i * columns, e.prior[0] + (i + 1) * columns);
    kernels.bound(samples, 1, panels[i], rounding.depth(), priors.data(), nullptr, {bounds[i]});
    for (int64_t j = 0; j < columns; ++j) {
      logits[i][j] = e.logit(metric, 0, i * columns + j);
      bounds[i][j] = std::min(logits[i][j], bounds[i][j]);
    }
  }
  check("the lesser of bound and logit", bounds, exactly(logits));
}

void test_prototypes(const PrototypeExample& e, Metric metric, int64_t k) {
  const int64_t samples = e.x.rows, classes = e.prototypes.rows, width = e.x.columns;
  const Table<int64_t> listed(samples, std::min<int64_t>(classes, 9));
  for (int64_t b = 0; b < samples; ++b) std::iota(listed[b], listed[b] + listed.columns, -1);
  const cpu::Slots all{samples, classes}, some{samples, listed.columns, listed.input()};
  const Lists of_all = e.lists(metric, all, k), of_some = e.lists(metric, some, k);
  const Table<float> centre(1, width, 0, 0.1f);

  everywhere(std::to_string(classes) + " prototypes", [&](cpu::Team& team) {
    const cpu::PrototypeKernels& kernels = cpu::prototype_kernels_for(cpu::instruction_set());
    const cpu::Rounding rounding(kernels, metric, {centre[0], size_t(width)});
    const Table<cpu::Word> panels(classes / kernels.columns, rounding.panel_size(), 0, 0xffffffff);
    rounding.pack(e.prototypes.input(), panels.view(), team);
    if (samples && width) check_bounds(e, metric, kernels, rounding, panels);
    const auto check_slots = [&](const cpu::Slots& slots, const Lists& expected, bool normalize) {
      check_ranking(expected, normalize, [&](const cpu::Ranking& out) {
        cpu::rank_prototypes({e.x.input(), e.prototypes.input(), metric, e.kScale, e.seen[0],
                              e.present[0], e.prior[0], slots, panels.input(), centre[0]},
                             kernels, out, team);
      });
    };
    check_slots(all, of_all, false);
    check_slots(some, of_some, false);
    if (team.size() > 1) check_slots(all, of_all, true);
  });
}

void test_prototype_tables(Random& random) {
  // Samples, classes, width, k and offset.
  constexpr int64_t kShapes[][5] = {
      {0, 5, 3, 1, 0},      {2, 0, 3, 1, 0},    {2, 170, 0, 1, 0}, {1, 7, 16, 9, 0},
      {9, 613, 21, 2, 0},   {3, 2500, 2, 5, 0},  // three stages, and bounds that are nearly met
      {3, 900, 5, 1, 1000},                      // far from the centre, so that the scan gives up
      {131, 141, 3, 1, 0},                       // two groups of samples
  };
  for (const auto& [samples, classes, width, k, offset] : kShapes) {
    const PrototypeExample example(samples, classes, width, offset, random);
    for (const Metric metric : {Metric::sqeuclidean, Metric::cosine, Metric::dot}) {
      test_prototypes(example, metric, k);
    }
  }
}

}  // namespace
}  // namespace pyzsl::test

int main() {
  using namespace pyzsl;
  using namespace pyzsl::test;
  Random random(1);
  test_shapes(random);
  for (const Metric metric : {Metric::sqeuclidean, Metric::cosine, Metric::dot}) {
    test_plan(PlanExample(130, 21, 37, metric, random));
    test_plan(PlanExample(3, 70, 0, metric, random));
  }
  for (const Dtype dtype : kDtypes) test_logits_with_ties_absent_classes_and_nan(dtype, random);
  test_every_narrow_logit(Dtype::float16, random);
  test_hidden_activations_and_metrics(random);
  for (const Activation activation : kHiddenActivations) test_activation(activation);
  test_prototype_tables(random);

  bool failed = false;
  for (const auto& [set, tally] : tallies) {
    std::printf("%s: %ld checks, %ld failures\n", set.c_str(), long(tally.checks),
                long(tally.failures));
    failed |= tally.failures > 0;
  }
  return failed;
}
