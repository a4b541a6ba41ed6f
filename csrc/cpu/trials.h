// What an instruction set provides for the search.
#pragma once

#include "common/activation.h"
#include "common/matrix.h"

namespace pyzsl::cpu {

// The product's operands are 32-bit words: one float32, or two bfloat16 adjacent in depth.
using Word = uint32_t;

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

}  // namespace pyzsl::cpu
