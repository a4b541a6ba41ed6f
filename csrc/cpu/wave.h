// A call works through its (sample, slot) pairs in waves of bounded size, so that scratch memory
// does not grow with the batch or with the number of classes.
#pragma once

#include <vector>

#include "cpu/ops.h"
#include "cpu/product.h"

namespace pyzsl::cpu {

struct Pair {
  int64_t sample, slot, klass;
};

// Samples that visit a class together, so that its term is fetched from memory once for all.
constexpr int64_t kSampleGroup = 16;

struct Wave {
  Range samples, slots;

  int64_t size() const { return samples.count * slots.count; }

  int64_t place(int64_t sample, int64_t slot) const {
    return (sample - samples.first) * slots.count + slot - slots.first;
  }

  // A range of the pairs in visiting order (by group, slot and sample), without the empty slots.
  void list(const Slots& all, Range range, std::vector<Pair>& pairs) const {
    pairs.clear();
    for (int64_t at = range.first, end = at + range.count; at < end;) {
      const Range group = piece(at / (kSampleGroup * slots.count), kSampleGroup, samples.count);
      const int64_t within = at - group.first * slots.count;
      int64_t member = within % group.count;
      for (int64_t slot = within / group.count; slot < slots.count && at < end; ++at) {
        Pair pair{samples.first + group.first + member, slots.first + slot, 0};
        pair.klass = all.class_at(pair.sample, pair.slot);
        if (pair.klass >= 0) pairs.push_back(pair);
        if (++member == group.count) member = 0, ++slot;
      }
    }
  }
};

// Covers all pairs with waves of nearly equal size, each of at most about `limit` pairs.
template <class Visit>
void for_each_wave(const Slots& all, int64_t limit, Visit visit) {
  if (all.samples == 0 || all.count == 0) return;
  const int64_t across = ceil_div(all.count, ceil_div(limit, std::min(all.samples, kSampleGroup)));
  const int64_t width = ceil_div(all.count, across);
  const int64_t down = ceil_div(all.samples, std::max(limit / width, kSampleGroup));
  const int64_t height = ceil_div(all.samples, down);
  for (int64_t row = 0; row * height < all.samples; ++row) {
    for (int64_t column = 0; column * width < all.count; ++column) {
      visit(Wave{piece(row, height, all.samples), piece(column, width, all.count)});
    }
  }
}

}  // namespace pyzsl::cpu
