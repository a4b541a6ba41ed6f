#pragma once

#include "cpu/ops.h"
#include "cpu/product.h"

namespace pyzsl::cpu {

// The output layer as the forward product's right operand. A block comes from the packed copy if
// these kernels made it; otherwise it is packed when needed, and no whole copy ever exists.
class Weights {
 public:
  Weights(const Kernels& kernels, const Matrix& weight, std::span<const Word> packed);

  const Word* block(Range outputs, Range depth, Word* scratch, int64_t panel) const;

 private:
  const Kernels& kernels_;
  Matrix weight_;
  const Word* packed_;
};

}  // namespace pyzsl::cpu
