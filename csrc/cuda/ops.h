// The CUDA operations. Callers own all memory, and pass shapes that agree and indices in range.
// Nothing here waits for the device.
#pragma once

#include <string>

#include "common/activation.h"
#include "common/matrix.h"

namespace pyzsl::cuda {

struct Stream {
  int device;
  void* handle;
};

// Why the kernels cannot run on this device. Empty if they can.
std::string obstacle(int device);
int multiprocessors(int device);

// The arithmetic of the matrix product. Its sums are float32 in every case.
enum class Precision { float32, tf32, bfloat16, float16 };

// A block takes kPairs pairs of a sample and a slot, kDepth hidden units at a time, and either
// kNarrow or kWide outputs. Only 16-bit weights leave shared memory for kWide.
constexpr int kPairs = 128, kDepth = 32, kNarrow = 128, kWide = 256;

// `weight` and `sample_hidden` are padded with zeros to whole tiles, in 16-byte aligned rows.
struct Problem {
  View<const float> x, sample_hidden;
  Matrix class_hidden, weight;
  const float* bias;
  View<const int64_t> candidates;  // without data, slot c holds class c
  Activation activation;
  float negative_slope;
};

// The tile width that suits this weight, before padding, and this many pairs.
int tile_width(Dtype dtype, int64_t outputs, int64_t pairs, int device);

// `parts` has a copy of `out` for each tile of outputs, one below the other. With one tile it is
// not used.
void distance(const Problem& problem, int width, bool tf32, View<float> parts, View<float> out,
              Stream stream);

// Some slots of some samples. Their logits are `factor * values`.
struct Logits {
  Matrix values;
  float factor;
  View<const int64_t> candidates;  // without data, slot c holds class `first + c`
  int64_t first;                   // the number of slots that earlier scans covered
};

// Each sample's slots are dealt to lanes. A lane has running reductions of its own, which last
// from one scan to the next.
struct Lanes {
  View<double> softmax;   // [samples, 2 lanes]: a peak and a sum for each
  View<float> logits;     // [2 samples, lanes k]: the seen side first; k is 0 for a loss
  View<int64_t> classes;  // likewise

  PYZSL_INLINE int64_t samples() const { return softmax.rows; }
  PYZSL_INLINE int64_t count() const { return softmax.columns / 2; }
  PYZSL_INLINE int64_t k() const { return logits.columns / count(); }
};

// What a scan looks for besides the normaliser. Either may be null.
struct Wanted {
  const uint8_t* seen;    // the two lists
  const int64_t* target;  // each sample's logit for this class
  float* target_logit;
};

// The lanes' reductions merged: best first, or NaN and -1 throughout after a NaN logit.
struct Ranking {
  View<float> logits[2];  // [samples, k] for the seen side, then for the unseen
  View<int64_t> classes[2];
  View<float> normalizer;  // [2, samples], if it has data: the peak, and the log of the sum
};

// The number of lanes that fills the device, where there are enough slots.
int64_t lane_count(int64_t samples, int64_t slots, int64_t k, int device);
void scan(const Logits& logits, const Wanted& wanted, const Lanes& lanes, Stream stream);
void merge(const Lanes& lanes, const Ranking& out, Stream stream);

}  // namespace pyzsl::cuda
