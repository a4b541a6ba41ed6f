#include "cpu/reduce.h"

#include <cfloat>
#include <cmath>

namespace pyzsl::cpu {

RunningSoftmax::RunningSoftmax(const Kernels& kernels, int64_t samples, const Lanes& lanes)
    : kernels_(kernels), samples_(samples), lanes_(lanes.count()), states_(samples * lanes_) {}

void RunningSoftmax::add(int64_t sample, int64_t lane, const float* logits, int64_t count) {
  const float peak = kernels_.maximum(logits, count);
  const float sum = kernels_.sum_exp(logits, count, std::isinf(peak) ? 0 : peak);
  states_[sample * lanes_ + lane].merge({peak, sum});
}

void RunningSoftmax::finish(Normalizer<float> out) const {
  for (int64_t sample = 0; sample < samples_; ++sample) {
    LogSumExp total;
    for (int64_t lane = 0; lane < lanes_; ++lane) total.merge(states_[sample * lanes_ + lane]);
    out.peak[sample] = total.peak;
    out.log_sum[sample] = total.log_sum();
  }
}

RunningRanking::RunningRanking(const Kernels& kernels, const Slots& slots, const uint8_t* seen,
                               const Lanes& lanes, const Ranking& out)
    : kernels_(kernels),
      slots_(slots),
      seen_(seen),
      lanes_(lanes),
      out_(out),
      met_nan_(slots.samples * lanes.count()),
      floors_(2 * slots.samples, -FLT_MAX),
      logits_(slots.samples * (lanes.count() - 1) * 2 * out.logits.columns, -INFINITY),
      classes_(logits_.size(), -1) {
  if (out.normalizer.peak) softmax_.emplace(kernels, slots.samples, lanes);
  lanes.for_each(slots.samples, out.logits.columns, [&](int64_t sample) {
    for (const bool side : {true, false}) list(sample, 0, side).fill(-INFINITY);
  });
}

TopK RunningRanking::list(int64_t sample, int64_t lane, bool seen) {
  const int64_t k = out_.logits.columns, row = seen ? sample : slots_.samples + sample;
  if (lane == 0) return {out_.logits[row], out_.classes[row], k};
  const int64_t offset = (row * (lanes_.count() - 1) + lane - 1) * k;
  return {&logits_[offset], &classes_[offset], k};
}

void RunningRanking::raise_floor(int64_t sample, bool seen, float floor) {
  floors_[2 * sample + seen] = std::max(floors_[2 * sample + seen], floor);
}

float RunningRanking::floor(int64_t sample, int64_t lane, bool seen) {
  return std::max(floors_[2 * sample + seen], list(sample, lane, seen).worst());
}

// The logits are dealt into buckets. The k-th largest of the buckets' maxima is one of k logits.
void RunningRanking::preview(int64_t sample, const float* logits, int64_t count) {
  constexpr int64_t kMostBuckets = 2048, kRounds = 128;
  const int64_t k = out_.logits.columns, buckets = round_up(3 * k, 16);
  if (k < 16 || buckets > std::min(kMostBuckets, count / 4)) return;
  float maxima[2][kMostBuckets];
  for (float* side : maxima) std::fill_n(side, buckets, -INFINITY);
  for (int64_t round = 0; round < std::min(kRounds, count / buckets); ++round) {
    const int64_t first = round * buckets;
    kernels_.raise_sides(logits + first, seen_ + first, buckets, maxima[true], maxima[false]);
  }
  for (const bool seen : {true, false}) {
    std::nth_element(maxima[seen], maxima[seen] + k - 1, maxima[seen] + buckets, std::greater());
    raise_floor(sample, seen, maxima[seen][k - 1]);
  }
}

void RunningRanking::add(int64_t sample, int64_t lane, Range slots, const float* logits) {
  if (softmax_) softmax_->add(sample, lane, logits, slots.count);
  uint8_t& met_nan = met_nan_[sample * lanes_.count() + lane];
  if (met_nan) return;

  uint8_t gathered[kRunLength];
  const uint8_t* seen = slots_.candidates ? gathered : seen_ + slots.first;
  for (int64_t i = 0; slots_.candidates && i < slots.count; ++i) {
    const int64_t klass = slots_.class_at(sample, slots.first + i);
    gathered[i] = klass >= 0 && seen_[klass];
  }

  const TopK best_seen = list(sample, lane, true), best_unseen = list(sample, lane, false);
  for (int64_t i = 0; i < slots.count; ++i) {
    i += kernels_.find_contender(logits + i, seen + i, slots.count - i,
                                 std::max(best_seen.worst(), floors_[2 * sample + 1]),
                                 std::max(best_unseen.worst(), floors_[2 * sample]));
    if (i == slots.count) return;
    if (std::isnan(logits[i])) {
      met_nan = true;
      return;
    }
    (seen[i] ? best_seen : best_unseen).offer(logits[i], slots_.class_at(sample, slots.first + i));
  }
}

void RunningRanking::finish() {
  if (softmax_) softmax_->finish(out_.normalizer);
  lanes_.for_each(slots_.samples, 8 * out_.logits.columns, [&](int64_t sample) {
    const uint8_t* met_nan = &met_nan_[sample * lanes_.count()];
    for (const bool side : {true, false}) {
      const TopK best = list(sample, 0, side);
      for (int64_t lane = 1; lane < lanes_.count(); ++lane) best.merge(list(sample, lane, side));
      best.sort();
      if (std::count(met_nan, met_nan + lanes_.count(), 1)) best.fill(NAN);
    }
  });
}

}  // namespace pyzsl::cpu
