#include "cpu/estimates.h"

#include <cfloat>
#include <cmath>

#include "cpu/dispatch.h"
#include "cpu/queries.h"

namespace pyzsl::cpu {
namespace {

View<const float> first_columns(View<const float> rows, int64_t count) {
  return {rows.data, rows.rows, count, rows.stride};
}

}  // namespace

Segment::Segment(const SearchKernels& kernels, View<const float> rows, int64_t components,
                 Team& team)
    : kernels_(kernels),
      components_(kernels, first_columns(rows, components), std::vector<float>(rows.rows).data(),
                  team),
      centres_(rows.columns - components),
      lengths_(centres_ * panels() * kernels.columns) {
  const int64_t stride = panels() * kernels.columns;
  for (int64_t panel = 0; panel < panels(); ++panel) {
    const Range classes = piece(panel, kernels.columns, rows.rows);
    for (int64_t centre = 0; centre < centres_; ++centre) {
      for (int64_t row = classes.first; row < classes.first + classes.count; ++row) {
        lengths_[centre * stride + row] = rows[row][components + centre];
      }
    }
  }
}

void Segment::scan(Trial& query, int64_t centre, float weight, Range some, float* out) const {
  const float* lengths = lengths_.data() + (centre * panels() + some.first) * kernels_.columns;
  cpu::scan(kernels_, components_, some, query, lengths, weight, out);
}

void Segment::prefetch(int64_t centre) const {
  const int64_t padded = panels() * kernels_.columns, line = 16;
  const Panel first = components_.panel(0), last = components_.panel(panels() - 1);
  const auto* end = reinterpret_cast<const float*>(last.weights + depth() * kernels_.columns);
  for (const float* at = first.steps; at < end; at += line) __builtin_prefetch(at);
  for (int64_t i = 0; i < padded; i += line) __builtin_prefetch(&lengths_[centre * padded + i]);
}

// The estimates are dealt into buckets. The n-th largest of the buckets' maxima has n at or above
// it, and seldom many more.
Likeliest::Likeliest(std::span<const float> estimates, const uint8_t* seen, int64_t least)
    : estimates_(estimates), seen_(seen), kernels_(kernels_for(Dtype::float32)) {
  if (least == 0) return;
  const int64_t buckets = round_up(3 * least, 16), dealt = round_up(256, buckets);
  const int64_t count = std::ssize(estimates);
  std::vector<float> memory(2 * dealt, -FLT_MAX);
  const BySide<float*> maxima = {memory.data(), memory.data() + dealt};
  for (int64_t first = 0; first < count; first += dealt) {
    kernels_.raise_sides(&estimates[first], seen + first, std::min(dealt, count - first),
                         maxima[true], maxima[false]);
  }
  BySide<float> floors;
  for (const bool side : {true, false}) {
    float* own = maxima[side];
    for (int64_t first = buckets; first < dealt; first += buckets) {
      for (int64_t i = 0; i < buckets; ++i) own[i] = std::max(own[i], own[first + i]);
    }
    std::nth_element(own, own + least - 1, own + buckets, std::greater());
    floors[side] = own[least - 1];
    gathered_[side].reserve(buckets);
  }
  gather(floors);
}

void Likeliest::gather(BySide<float> floors) {
  const int64_t count = std::ssize(estimates_);
  for (float& floor : floors) floor = std::max(floor, -FLT_MAX);
  for (int64_t i = 0; i < count; ++i) {
    i += kernels_.find_contender(&estimates_[i], seen_ + i, std::min<int64_t>(count - i, INT32_MAX),
                                 floors[true], floors[false]);
    if (i == count) break;
    const bool side = seen_[i];
    met_nan_ |= std::isnan(estimates_[i]);
    if (estimates_[i] >= floors[side] && !(floors_[side] && estimates_[i] >= *floors_[side])) {
      gathered_[side].push_back({estimates_[i], i});
    }
  }
  for (const bool side : {true, false}) {
    floors_[side] = std::min(floors[side], floors_[side].value_or(INFINITY));
  }
}

std::span<const Estimate> Likeliest::take(bool seen, int64_t most, float floor) {
  std::vector<Estimate>& own = gathered_[seen];
  floor = std::max(floor, -FLT_MAX);
  if (floor < floors_[seen].value_or(INFINITY) && std::ssize(own) - taken_[seen] < most) {
    BySide<float> floors = {INFINITY, INFINITY};
    floors[seen] = floor;
    gather(floors);
  }
  const auto first = own.begin() + taken_[seen];
  auto last = std::partition(first, own.end(), [&](const Estimate& e) { return e.logit >= floor; });
  if (last - first > most) {
    std::nth_element(first, first + most, last);
    last = first + most;
  }
  std::sort(first, last);
  taken_[seen] += last - first;
  return {first, last};
}

}  // namespace pyzsl::cpu
