// The output layer as the pruned search reads it: a few outputs at a time, each at its full depth.
#pragma once

#include <span>

#include "cpu/kernels.h"
#include "cpu/team.h"

namespace pyzsl::cpu {

// The numbers that integer kernels use in place of `weight`.
void round_weight(const SearchKernels& kernels, View<const float> weight, View<float> out);

class Panels {
 public:
  Panels(const SearchKernels& kernels, int64_t outputs, int64_t hidden);

  const SearchKernels& kernels() const { return kernels_; }
  int64_t count() const { return ceil_div(outputs_, kernels_.columns); }
  int64_t depth() const { return depth_; }
  int64_t size() const { return count() * panel_size(); }

  // `out` has `size()` words. Integer kernels get each row of `weight` rounded to a step of its
  // own.
  void pack(View<const float> weight, const float* bias, Word* out, Team& team) const;

  // The same panels with their outputs in this order.
  void reorder(const Word* packed, std::span<const int64_t> order, Word* out) const;

  Panel at(const Word* packed, int64_t index) const;

 private:
  // The bias, the steps and the totals come first.
  int64_t panel_size() const { return (3 + depth_) * kernels_.columns; }

  const SearchKernels& kernels_;
  int64_t outputs_, depth_;
};

}  // namespace pyzsl::cpu
