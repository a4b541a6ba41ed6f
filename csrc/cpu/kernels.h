// What an instruction set provides. Blocking and threads are written once, on top of this table.
#pragma once

#include "common/activation.h"
#include "common/matrix.h"
#include "common/metric.h"
#include "cpu/trials.h"

namespace pyzsl::cpu {

// A block's depth in words. The left operand's rows lie a constant apart, so that the microkernel
// reaches all of them from one register; the extra cache line spreads them over the cache's sets.
constexpr int kBlockDepth = 512;
constexpr int kLeftStride = kBlockDepth + 16;

// What follows the first layer.
struct Hidden {
  Activation activation;
  float parameter;
};

// Sums over some outputs g of a counterfactual, of g x and of g^2.
struct Overlap {
  float dot, squares;
};

// The gradient of a similarity's distance is `cross` x + `own` g in g, and `cross` g in x.
struct Pull {
  float cross, own;
};

struct Kernels {
  int rows, columns;  // of the register tile
  int per_word;       // numbers in a word
  int block_columns;  // kBlockDepth x block_columns words of the right operand stay in the L2 cache

  // out[rows, columns] (+)= left[rows, depth] * right[depth, columns], for one panel
  void (*multiply)(const Word* left, const Word* right, int depth, int columns, float* out,
                   int64_t out_stride, bool accumulate);

  // One row of the left operand, of at most kBlockDepth words.
  void (*encode)(const float* values, int count, Word* out);
  void (*encode_hidden)(const float* sample, Run klass, int count, Hidden hidden, Word* out);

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

  // The same two steps for the cosine and the dot product.
  Overlap (*similarity)(const float* product, const float* bias, const float* x, int count,
                        Activation activation, float* generated);
  void (*similarity_backward)(float* generated, const float* x, int count, Activation activation,
                              Pull pull, float* grad_x, float* grad_bias);

  void (*hidden)(const float* sample, Run klass, int count, Hidden hidden, float* out);
  void (*hidden_backward)(const float* grad_hidden, const float* sample, Run klass, int count,
                          Hidden hidden, float* grad_sample, float* grad_class);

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
extern const SearchKernels kAvx2Int16, kVnniInt16, kAmxBf16, kAmxInt8;

}  // namespace pyzsl::cpu
