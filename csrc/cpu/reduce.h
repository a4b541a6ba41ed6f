// Running reductions over each sample's logits, which arrive in short runs.
#pragma once

#include <vector>

#include "common/log_sum_exp.h"
#include "common/top_k.h"
#include "cpu/wave.h"

namespace pyzsl::cpu {

constexpr int64_t kRunLength = 2048;

// Shares out the logits. With fewer samples than threads, each sample's slots are cut into lanes.
// A lane has a running state of its own, and the lanes are merged in order at the end.
class Lanes {
 public:
  Lanes(const Slots& slots, Team& team)
      : team_(team),
        count_(std::max<int64_t>(
            1, std::min(ceil_div(team.size(), std::max<int64_t>(slots.samples, 1)),
                        slots.count / kLeastTask))) {}

  int64_t count() const { return count_; }

  // Calls visit(sample, lane, slots) for runs of at most kRunLength slots.
  template <class Visit>
  void for_each_run(const Wave& wave, Visit visit) const {
    const int64_t width = ceil_div(wave.slots.count, count_);
    for_each(wave.samples.count * count_, width, [&](int64_t item) {
      const Range lane = piece(item % count_, width, wave.slots.count);
      for (int64_t index = 0; index * kRunLength < lane.count; ++index) {
        const Range run = piece(index, kRunLength, lane.count);
        visit(wave.samples.first + item / count_, item % count_,
              Range{wave.slots.first + lane.first + run.first, run.count});
      }
    });
  }

  // Calls visit(item) in parallel, for items that each handle about `size` numbers.
  template <class Visit>
  void for_each(int64_t items, int64_t size, Visit visit) const {
    const int64_t grain = ceil_div(kLeastTask, size + 1);
    team_.run(ceil_div(items, grain), [&](int64_t task, int) {
      const Range range = piece(task, grain, items);
      for (int64_t i = 0; i < range.count; ++i) visit(range.first + i);
    });
  }

 private:
  static constexpr int64_t kLeastTask = 4096;
  Team& team_;
  int64_t count_;
};

class RunningSoftmax {
 public:
  RunningSoftmax(const Kernels& kernels, int64_t samples, const Lanes& lanes);

  void add(int64_t sample, int64_t lane, const float* logits, int64_t count);
  void finish(Normalizer<float> out) const;

 private:
  const Kernels& kernels_;
  int64_t samples_, lanes_;
  std::vector<LogSumExp> states_;
};

// Both top-K lists of every sample, and its normaliser if that is wanted.
class RunningRanking {
 public:
  RunningRanking(const Kernels& kernels, const Slots& slots, const uint8_t* seen,
                 const Lanes& lanes, const Ranking& out);

  void add(int64_t sample, int64_t lane, Range slots, const float* logits);

  // Logits below a floor are passed over, so it must not lie above its side's k-th best.
  void raise_floor(int64_t sample, bool seen, float floor);
  // Finds floors from the first logits of a sample. That spares most offers to a long list.
  void preview(int64_t sample, const float* logits, int64_t count);
  // What a logit has to reach. It is finite, so that -inf never does.
  float floor(int64_t sample, int64_t lane, bool seen);

  void finish();

 private:
  TopK list(int64_t sample, int64_t lane, bool seen);

  const Kernels& kernels_;
  const Slots& slots_;
  const uint8_t* seen_;
  const Lanes& lanes_;
  const Ranking& out_;
  std::optional<RunningSoftmax> softmax_;
  std::vector<uint8_t> met_nan_;
  std::vector<float> floors_;
  // The first lane's lists live in the output, and the other lanes' here.
  std::vector<float> logits_;
  std::vector<int64_t> classes_;
};

}  // namespace pyzsl::cpu
