// The parts of a search that give a class its logit and its place.
#pragma once

#include <atomic>
#include <cfloat>
#include <cmath>
#include <mutex>

#include "cpu/reduce.h"
#include "cpu/search.h"

namespace pyzsl::cpu {

// Each sample's best classes so far, which all threads share.
class Leaders {
 public:
  Leaders(const Search& search, const Ranking& out, Team& team);

  bool is_eligible(int64_t klass) const {
    return (!s_.present || s_.present[klass]) && prior(klass) != -INFINITY;
  }

  // The distance that a class must not pass. It is rounded up, since a farther class may get the
  // same logit and win by its lower index.
  float limit(int64_t sample, bool seen, double prior) const {
    const double floor = floors_[2 * sample + seen].load(std::memory_order_relaxed);
    const double slack = FLT_MIN + 4 * FLT_EPSILON * (std::abs(prior) + std::abs(floor));
    return (prior - floor + slack) * inverse_scale_;
  }
  float limit(const Pair& pair) const {
    return limit(pair.sample, s_.seen[pair.klass], prior(pair.klass));
  }

  // The trials have been through all outputs.
  void offer(std::span<Trial* const> trials);
  void finish() { ranking_.finish(); }

 private:
  float prior(int64_t klass) const { return s_.prior ? s_.prior[klass] : 0; }
  void tighten(int64_t sample, bool seen);

  const Search& s_;
  const Slots all_;
  const Lanes one_lane_;
  RunningRanking ranking_;  // under mutex_
  std::mutex mutex_;
  std::vector<std::atomic<float>> floors_;
  const double inverse_scale_;
};

// The roots of a sample's limits under the squared distance, as they are now or tighter.
class Radii {
 public:
  Radii(const Search& search, const Leaders& leaders, int64_t sample)
      : s_(search),
        leaders_(leaders),
        sample_(sample),
        sides_{root(leaders.limit(sample, false, 0)), root(leaders.limit(sample, true, 0))} {}

  float of(int64_t klass) const {
    return s_.prior ? root(leaders_.limit({sample_, 0, klass})) : sides_[!!s_.seen[klass]];
  }

 private:
  static float root(float limit) { return std::sqrt(std::max(limit, 0.0f)); }

  const Search& s_;
  const Leaders& leaders_;
  const int64_t sample_;
  const float sides_[2];
};

// Beyond the ratio of two sums of so many squares, which each err by half an epsilon for a term.
inline float sum_rounding(int64_t terms) { return 1 + 2 * FLT_EPSILON * (terms + 32); }

// A sample's classes in `search.first`.
std::vector<int64_t> rising_first(const Search& search, int64_t sample);

// Takes pairs through a network on one thread, and offers those that stay within their limits.
class alignas(64) Scorer {
 public:
  // The trials that go through the later panels together.
  static int64_t capacity(const Network& network);

  // It takes memory for no more than `most` pairs.
  Scorer(const Search& search, const Network& network, Leaders& leaders, int64_t most);

  void score(std::span<const Pair> pairs);

 private:
  int advance(Trial** trials, int count, int64_t panel) const;
  void finish(Trial** trials, int live);

  const Search& s_;
  const Network& network_;
  const SearchKernels& kernels_;
  Leaders& leaders_;
  const std::optional<float> slope_;
  const int64_t panels_, capacity_;
  Trials trials_;  // the live ones come first, and the rest are free
  std::optional<Body> body_;
  Buffer<float> scratch_;
};

// Scores the eligible classes of these slots on all threads. `tried` [C, B], unless it is empty,
// marks pairs to leave out.
void score_slots(const Search& search, const Network& network, const Slots& slots,
                 const std::vector<bool>& tried, Leaders& leaders, Team& team);

}  // namespace pyzsl::cpu
