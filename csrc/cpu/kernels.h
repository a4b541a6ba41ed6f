// What an instruction set provides. Blocking and threads are written once, on top of this table.
#pragma once

#include "common/activation.h"
#include "common/matrix.h"

namespace pyzsl::cpu {

// The product's operands are 32-bit words: one float32, or two bfloat16 adjacent in depth.
using Word = uint32_t;

// A block's depth in words. The left operand's rows lie a constant apart, so that the microkernel
// reaches all of them from one register; the extra cache line spreads them over the cache's sets.
constexpr int kBlockDepth = 512;
constexpr int kLeftStride = kBlockDepth + 16;

// One (sample, class) pair of the pruned search. Its hidden row follows it in memory.
struct alignas(64) Trial {
  const float* x;
  int64_t sample, klass;
  float distance, limit;  // the partial sum, and what it must not pass
  float low, step;        // an integer q in the row stands for low + step * q

  PYZSL_INLINE Word* hidden() { return reinterpret_cast<Word*>(this + 1); }
};

// Adjacent outputs of the generator.
struct Panel {
  const float *bias, *steps, *totals;  // for integer weights, each output's unit and sum
  const Word* weights;                 // [depth, the kernels' columns]
  int64_t first;
  int columns, depth;
};

struct SearchKernels {
  int rows, columns;
  int per_word, spacing;  // a word holds numbers that lie `spacing` apart in depth

  // `scratch` has room for `count` numbers, rounded up to 64.
  void (*encode)(const float* sample, Run klass, int count, float slope, float* scratch,
                 Trial& out);

  // Adds the panel's part of each distance. Moves the trials that are within their limits, or NaN,
  // to the front, and returns their number.
  int (*advance)(Trial** trials, int count, const Panel& panel, Activation activation);
};

struct Kernels {
  int rows, columns;  // of the register tile
  int per_word;       // numbers in a word
  int block_columns;  // kBlockDepth x block_columns words of the right operand stay in the L2 cache

  // out[rows, columns] (+)= left[rows, depth] * right[depth, columns], for one panel
  void (*multiply)(const Word* left, const Word* right, int depth, int columns, float* out,
                   int64_t out_stride, bool accumulate);

  // One row of the left operand.
  void (*encode)(const float* values, int count, Word* out);
  void (*encode_hidden)(const float* sample, Run klass, int count, float slope, Word* out);

  // The right operand, as zero-padded panels of [depth, columns] words that lie `panel` words
  // apart. `pack` reads a [depth, width] source and `pack_transposed` a [width, depth] one.
  void (*pack)(Matrix source, Word* out, int64_t panel);
  void (*pack_transposed)(Matrix source, Word* out, int64_t panel);

  // Sum of (activation(product + bias) - x)^2. The activations go to `generated` if it is set.
  float (*distance)(const float* product, const float* bias, const float* x, int count,
                    Activation activation, float* generated);

  // Turns `generated` into the gradient of the product, and adds to the other two gradients.
  void (*distance_backward)(float* generated, const float* x, int count, Activation activation,
                            float grad_distance, float* grad_x, float* grad_bias);

  void (*hidden)(const float* sample, Run klass, int count, float slope, float* out);
  void (*hidden_backward)(const float* grad_hidden, const float* sample, Run klass, int count,
                          float slope, float* grad_sample, float* grad_class);

  void (*widen)(Run values, int count, float* out);
  void (*add)(const float* values, int count, float* out);
  void (*transpose)(View<const float> source, View<float> out);
  float (*maximum)(const float* values, int count);  // passes over NaN
  float (*sum_exp)(const float* values, int count, float shift);

  // The first logit that is NaN or reaches its side's floor, or `count` if there is none.
  int (*find_contender)(const float* logits, const uint8_t* seen, int count, float seen_floor,
                        float unseen_floor);

  // Raises each seen[i] or unseen[i], by the side of logit i, to that logit. Passes over NaN.
  void (*raise_sides)(const float* logits, const uint8_t* is_seen, int count, float* seen,
                      float* unseen);

  SearchKernels search;
};

extern const Kernels kPortable, kNeon, kAvx2, kAvx512, kAvx512Bf16;
extern const SearchKernels kPortableInt8, kNeonDotInt8, kAvx2Int8, kVnniInt8;

}  // namespace pyzsl::cpu
