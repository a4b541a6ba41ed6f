// The pruned search, and its screen.
#include "checks.h"
#include "cpu/screen.h"
#include "plans.h"

namespace pyzsl::test {
namespace {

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

}  // namespace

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

void test_plans(Random& random) {
  for (const Metric metric : {Metric::sqeuclidean, Metric::cosine, Metric::dot}) {
    test_plan(PlanExample(130, 21, 37, metric, random));
    test_plan(PlanExample(3, 70, 0, metric, random));
  }
}

}  // namespace pyzsl::test
