// The running log-sum-exp and the two top-K lists. Each block is one warp.
#include <algorithm>

#include "common/log_sum_exp.h"
#include "common/top_k.h"
#include "cuda/numbers.h"

namespace pyzsl::cuda {
namespace {

// A thread has this many loads in flight, and a multiprocessor this many warps.
constexpr int kBatch = 8, kResidentWarps = 16;
constexpr int kRound = kBatch * kWarp;

// Lists up to this length are worked on in shared memory, and longer ones where they lie.
constexpr int kSharedLength = 128;

struct SharedLists {
  int64_t classes[2][kSharedLength];
  float logits[2][kSharedLength];
};

PYZSL_DEVICE TopK workspace(TopK home, int side) {
  auto& shared = shared_memory<SharedLists>();
  return home.k <= kSharedLength ? TopK{shared.logits[side], shared.classes[side], home.k} : home;
}

PYZSL_DEVICE void fill(TopK list, float logit) {
  for (int i = thread_index(); i < list.k; i += kWarp) {
    at(list.logits + i) = logit;
    at(list.classes + i) = -1;
  }
  sync_warp();
}

PYZSL_DEVICE void copy(TopK from, TopK to) {
  for (int i = thread_index(); from.logits != to.logits && i < to.k; i += kWarp) {
    at(to.logits + i) = at(from.logits + i);
    at(to.classes + i) = at(from.classes + i);
  }
  sync_warp();
}

// Every thread offers a class. Few beat a list's worst, and those take turns.
PYZSL_DEVICE void offer(TopK list, float logit, int64_t klass) {
  bool waiting = list.admits(logit, klass);
  for (int turn; (turn = first_voter(waiting)) >= 0;) {
    sync_warp();  // a vote does not order memory
    if (turn == thread_index()) list.offer(logit, klass);
    sync_warp();
    waiting = waiting && turn != thread_index() && list.admits(logit, klass);
  }
}

PYZSL_DEVICE float warp_maximum(float value) {
  PYZSL_UNROLL
  for (int mask = 1; mask < kWarp; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

PYZSL_DEVICE double warp_sum(double value) {
  PYZSL_UNROLL
  for (int mask = 1; mask < kWarp; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

// The threads share one peak, which seldom rises, so the merge seldom needs its float64 exp.
// The sum becomes NaN if and only if a logit is.
PYZSL_DEVICE void add(LogSumExp& softmax, const float (&logits)[kBatch]) {
  float peak = softmax.peak, sum = 0;
  PYZSL_UNROLL
  for (const float logit : logits) peak = fmaxf(peak, logit);
  peak = warp_maximum(peak);
  const float shift = fabsf(peak) == INFINITY ? 0 : peak;
  PYZSL_UNROLL
  for (const float logit : logits) sum += expf(logit - shift);
  softmax.merge({peak, sum});
}

PYZSL_DEVICE LogSumExp softmax_of(const Lanes& lanes, int64_t sample, int64_t lane) {
  const double* parts = lanes.softmax[sample] + 2 * lane;
  return {static_cast<float>(at(parts)), at(parts + 1)};
}

PYZSL_DEVICE TopK list_of(const Lanes& lanes, int side, int64_t sample, int64_t lane) {
  const int64_t row = side * lanes.samples() + sample, k = lanes.k();
  return {lanes.logits[row] + lane * k, lanes.classes[row] + lane * k, k};
}

struct Scan {
  Logits in;
  Wanted wanted;
  Lanes lanes;
};

// A block carries one lane of one sample through this scan's slots.
template <Dtype kDtype>
PYZSL_KERNEL(kWarp, kResidentWarps)
void scan_lane(const Scan work) {
  const auto& [in, wanted, lanes] = work;
  const int count = lanes.count(), sample = block_index() / count, lane = block_index() % count;
  const TopK homes[] = {list_of(lanes, 0, sample, lane), list_of(lanes, 1, sample, lane)};
  const TopK lists[] = {workspace(homes[0], 0), workspace(homes[1], 1)};
  LogSumExp softmax;
  if (in.first > 0) softmax = softmax_of(lanes, sample, lane);
  if (thread_index() > 0) softmax.sum = 0;
  PYZSL_UNROLL
  for (int side = 0; side < 2; ++side) {
    if (in.first == 0) fill(lists[side], -INFINITY);
    if (in.first > 0) copy(homes[side], lists[side]);
  }

  const auto* values = static_cast<const Bits<kDtype>*>(in.values.at(sample, 0).data);
  const int64_t* candidates = in.candidates.data ? in.candidates[sample] : nullptr;
  const int64_t target = wanted.target ? at(wanted.target + sample) : -1;
  const int slots = in.values.columns;
  for (int first = lane * kRound; first < slots; first += count * kRound) {
    float logits[kBatch];
    int64_t classes[kBatch];
    bool seen[kBatch];
    PYZSL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      // Past the end, the last slot is read and masked. A branch would hold up the other loads.
      const int place = first + i * kWarp + thread_index(),
                slot = place < slots ? place : slots - 1;
      const float logit = in.factor * widen<kDtype>(at(values + slot));
      const int64_t klass = candidates ? at(candidates + slot) : in.first + slot;
      logits[i] = place < slots ? logit : -INFINITY;
      classes[i] = place < slots ? klass : -1;
    }
    PYZSL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      seen[i] = wanted.seen && classes[i] >= 0 && at(wanted.seen + classes[i]);
    }
    add(softmax, logits);
    PYZSL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (wanted.target && classes[i] == target) at(wanted.target_logit + sample) = logits[i];
      if (wanted.seen) offer(seen[i] ? lists[0] : lists[1], logits[i], classes[i]);
    }
  }

  PYZSL_UNROLL
  for (int side = 0; side < 2; ++side) copy(lists[side], homes[side]);
  const double sum = warp_sum(softmax.sum);
  if (thread_index() == 0) {
    at(lanes.softmax[sample] + 2 * lane) = softmax.peak;
    at(lanes.softmax[sample] + 2 * lane + 1) = sum;
  }
}

struct Merge {
  Lanes lanes;
  Ranking out;
};

// A block merges one side of one sample.
PYZSL_KERNEL(kWarp, kResidentWarps) void merge_lanes(const Merge work) {
  const auto& [lanes, out] = work;
  const int sample = block_index() / 2, side = block_index() % 2;
  LogSumExp softmax;
  for (int lane = thread_index(); lane < lanes.count(); lane += kWarp) {
    softmax.merge(softmax_of(lanes, sample, lane));
  }
  softmax.merge({warp_maximum(softmax.peak), 0});
  softmax.sum = warp_sum(softmax.sum);
  if (out.normalizer.data && side == 0 && thread_index() == 0) {
    at(out.normalizer[0] + sample) = softmax.peak;
    at(out.normalizer[1] + sample) = softmax.log_sum();
  }

  const TopK all = list_of(lanes, side, sample, 0);
  const TopK home = side == 0 ? TopK{out.logits[0][sample], out.classes[0][sample], all.k}
                              : TopK{out.logits[1][sample], out.classes[1][sample], all.k};
  if (isnan(softmax.sum)) return fill(home, NAN);

  // The first lane's list is a heap already.
  const TopK list = workspace(home, 0);
  copy(all, list);
  for (int64_t first = all.k; first < lanes.logits.columns; first += kRound) {
    float logits[kBatch];
    int64_t classes[kBatch];
    PYZSL_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int64_t place = first + i * kWarp + thread_index();
      logits[i] = place < lanes.logits.columns ? at(all.logits + place) : -INFINITY;
      classes[i] = place < lanes.logits.columns ? at(all.classes + place) : -1;
    }
    PYZSL_UNROLL
    for (int i = 0; i < kBatch; ++i) offer(list, logits[i], classes[i]);
  }
  sync_warp();
  if (thread_index() == 0) list.sort();
  sync_warp();
  copy(list, home);
}

}  // namespace

int64_t lane_count(int64_t samples, int64_t slots, int64_t k, int device) {
  // A lane's first k logits on each side all enter its lists, one at a time. It pays only when
  // many more follow.
  const int64_t most = slots / std::max<int64_t>(4 * kRound, 16 * k);
  const int64_t filling = kResidentWarps * multiprocessors(device) / std::max<int64_t>(samples, 1);
  return std::max<int64_t>(1, std::min(most, filling));
}

void scan(const Logits& logits, const Wanted& wanted, const Lanes& lanes, Stream stream) {
  const Dtype dtype = logits.values.dtype;
  const auto kernel = dtype == Dtype::bfloat16  ? scan_lane<Dtype::bfloat16>
                      : dtype == Dtype::float16 ? scan_lane<Dtype::float16>
                                                : scan_lane<Dtype::float32>;
  launch(kernel, lanes.samples() * lanes.count(), kWarp, sizeof(SharedLists), stream,
         Scan{logits, wanted, lanes});
}

void merge(const Lanes& lanes, const Ranking& out, Stream stream) {
  launch(merge_lanes, 2 * lanes.samples(), kWarp, sizeof(SharedLists), stream, Merge{lanes, out});
}

}  // namespace pyzsl::cuda
