// What an instruction set provides for the search.
#pragma once

#include "common/activation.h"
#include "common/matrix.h"
#include "common/metric.h"

namespace pyzsl::cpu {

// The product's operands are 32-bit words: one float32, two bfloat16, or two or four integers.
using Word = uint32_t;

// In 16-bit integers, a hidden row and a row of weights are at most so many steps long before they
// are rounded. Then their product fits 32 bits, for rows of up to kMostInt16Width numbers.
constexpr float kHiddenLength = 32000, kWeightLength = 65000;
constexpr int64_t kMostInt16Width = 1 << 16;

constexpr int kSieveDirections = 8, kSieveBlock = 32;

// One (sample, class) pair of the pruned search. Its hidden row follows it in memory.
struct alignas(64) Trial {
  const float* x;
  int64_t sample, klass;
  float distance = 0, limit;  // the partial sum, and what the distance must not pass
  float low = 0, step = 0;    // an integer q in the row stands for low + step * q
  // For a similarity the sum is of -x * output. These are the squared lengths of both so far.
  float x_length = 0, length = 0;

  PYZSL_INLINE Word* hidden() { return reinterpret_cast<Word*>(this + 1); }
};

// Adjacent outputs of the generator.
struct Panel {
  const float *bias, *steps, *totals;  // for integer weights, each output's unit and sum
  const Word* weights;                 // [depth, the kernels' columns]
  int64_t first;
  int columns, depth;
  // Optional: memory to fetch meanwhile, so many bytes for each word of each strip of trials.
  const char* fetch = nullptr;
  int64_t fetch_stride = 0;
};

struct SearchKernels {
  int rows, columns;
  int per_word, spacing;  // a word holds numbers that lie `spacing` apart in depth
  int depth_step;         // a row's words are padded to a multiple of this
  bool integers;

  // The row leaky_relu(sample + klass). `scratch` has room for `count` numbers, rounded up to 64.
  // 16-bit integers keep the trial's step if it suits the row, which spares them a pass.
  void (*encode)(const float* sample, const float* klass, int count, float slope, float* scratch,
                 Trial& out);

  // Adds the panel's part of each sum. Moves the trials that can still end within their limits,
  // or are NaN, to the front, and returns their number. For the cosine, x has length 1 or 0.
  int (*advance)(Trial** trials, int count, const Panel& panel, Activation activation,
                 Metric metric);

  // Adds to the sums what `advance` would, for outputs that are already known.
  void (*compare)(const float* outputs, int count, Metric metric, Trial& trial);

  // In 16-bit integers only: `encode` at the trial's step, whether or not that suits. Returns the
  // row's length.
  float (*round)(const float* sample, const float* klass, int count, float slope, Trial& out);

  // |leaky_relu(sample + class) weights + offsets|^2, for each class of a block. Its terms are
  // [count, kSieveBlock], and the weights [count, kSieveDirections]. They are float32, except that
  // 16-bit kernels take the words that `round` gives, a slope in [0, 1), and a product's `unit`.
  void (*sift)(const float* sample, const float* terms, int64_t count, float slope,
               const float* weights, float unit, const float* offsets, float* out);

  // Writes the panel's outputs to a row for each trial. Rows have room for whole panels.
  void (*project)(Trial* const* trials, int count, const Panel& panel, View<float> out);

  // One trial's products with `count` panels that lie `stride` words apart, without their bias,
  // less `weight` times `lengths`.
  void (*scan)(Trial& trial, const Panel& first, int64_t stride, int count, const float* lengths,
               float weight, float* out);

  // row * weight + bias, summed in double precision: an offset of the row cancels without loss.
  void (*affine)(const float* row, View<const float> weight, const double* bias, float* out);

  // The other steps of a plan. `out` may be `row`.
  void (*combine)(const float* row, const float* operand, int count, bool multiply, float* out);
  void (*activate)(const float* row, int count, Activation activation, float parameter, float* out);
  void (*normalize)(const float* row, int count, float eps, float* out);
};

}  // namespace pyzsl::cpu
