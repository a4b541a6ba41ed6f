// The search of a table of prototypes.
#include "prototypes.h"

#include "checks.h"

namespace pyzsl::test {
namespace {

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

}  // namespace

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

}  // namespace pyzsl::test
