// Estimates every class's logit from a small table, and finds the likeliest. See
// pyzsl/nn/_index.py.
#pragma once

#include <array>

#include "cpu/network.h"

namespace pyzsl::cpu {

// The index's rows for a run of classes: their components, and a squared length for each centre.
class Segment {
 public:
  Segment(const SearchKernels& kernels, View<const float> rows, int64_t components, Team& team);

  const SearchKernels& kernels() const { return kernels_; }
  int64_t classes() const { return components_.outputs(); }
  int64_t components() const { return components_.inputs(); }
  int64_t centres() const { return centres_; }
  int64_t panels() const { return components_.panels(); }
  int64_t depth() const { return components_.depth(); }

  // query · components - weight * length, for the classes of these panels. `out` has room for
  // whole panels.
  void scan(Trial& query, int64_t centre, float weight, Range panels, float* out) const;
  // Starts to fetch all that `scan` reads, which suits a short segment.
  void prefetch(int64_t centre) const;

 private:
  const SearchKernels& kernels_;
  Layer components_;
  int64_t centres_;
  std::vector<float> lengths_;  // [centres, whole panels]
};

struct Estimate {
  float logit;  // up to a constant for each sample
  int64_t klass;

  // The likeliest comes first.
  bool operator<(const Estimate& other) const {
    return logit > other.logit || (logit == other.logit && klass < other.klass);
  }
};

// Arrays of two are indexed by whether the side is seen.
template <class T>
using BySide = std::array<T, 2>;

// Hands out one sample's classes in order of their estimates. It sorts only what is asked for.
class Likeliest {
 public:
  // A class whose estimate is -inf is never handed out. Each side has `least` ready.
  Likeliest(std::span<const float> estimates, const uint8_t* seen, int64_t least);

  bool met_nan() const { return met_nan_; }

  // Up to `most` more of a side's classes, whose estimates reach `floor`. They last until the next
  // call.
  std::span<const Estimate> take(bool seen, int64_t most, float floor);

  // Makes ready the classes that reach these floors, for both sides in one pass.
  void gather(BySide<float> floors);

 private:
  std::span<const float> estimates_;
  const uint8_t* seen_;
  const Kernels& kernels_;
  BySide<std::optional<float>> floors_;  // of what has been gathered
  BySide<std::vector<Estimate>> gathered_;
  BySide<int64_t> taken_ = {};
  bool met_nan_ = false;
};

}  // namespace pyzsl::cpu
