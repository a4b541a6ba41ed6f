// The one blocked matrix product, behind the forward pass and both products of the backward pass.
#pragma once

#include <algorithm>

#include "cpu/buffer.h"
#include "cpu/kernels.h"

namespace pyzsl::cpu {

// Rows that share one block of the right operand. With this many, fetching and packing the block
// takes a few percent of the time spent using it.
constexpr int64_t kTileRows = 768;

// Rows in a tile of this depth: fewer when it is huge, so that a task stays short enough to poll.
inline int64_t tile_rows(int64_t depth) {
  return std::clamp<int64_t>(kTileRows * 16384 / std::max<int64_t>(depth, 1), 16, kTileRows);
}

struct Range {
  int64_t first, count;
};

// The `index`-th piece when `total` is cut every `size`.
inline Range piece(int64_t index, int64_t size, int64_t total) {
  const int64_t first = std::min(index * size, total);
  return {first, std::min(size, total - first)};
}

// One thread's product. Operands are asked for piece by piece, so neither exists as a whole.
class Product {
 public:
  explicit Product(const Kernels& kernels) : kernels_(kernels) {}

  // Multiplies [rows, depth] by [depth, columns], with at most block_columns columns.
  //   left(row, depth_range, out)         encodes part of a row
  //   right(depth_range, scratch, panel)  returns a packed block, which it may build in `scratch`
  //   finish(row, values)                 takes a finished row while it is in the L1 cache
  template <class Left, class Right, class Finish>
  void run(int64_t rows, int64_t columns, int64_t depth, Left left, Right right, Finish finish) {
    const Kernels& k = kernels_;
    const int64_t width = round_up(columns, k.columns), step = kBlockDepth * k.per_word;
    const int64_t blocks = std::max<int64_t>(ceil_div(depth, step), 1);
    // With a single block no sum is carried over, and every strip can use the same memory.
    const int64_t carry = blocks > 1;
    float* sums = sums_.reserve((carry ? round_up(rows, k.rows) : k.rows) * width);
    Word* strip = left_.reserve(k.rows * kLeftStride);
    Word* scratch = right_.reserve(ceil_div(std::min(depth, step), k.per_word) * width);

    for (int64_t block = 0; block < blocks; ++block) {
      const Range range = piece(block, step, depth);
      const int64_t words = ceil_div(range.count, k.per_word), panel = words * k.columns;
      const Word* packed = right(range, scratch, panel);
      for (int64_t row = 0; row < rows; row += k.rows) {
        const int64_t height = std::min<int64_t>(k.rows, rows - row);
        for (int64_t i = 0; i < height; ++i) left(row + i, range, strip + i * kLeftStride);
        for (int64_t i = height; i < k.rows; ++i) std::fill_n(strip + i * kLeftStride, words, 0);
        float* out = sums + carry * row * width;
        for (int64_t column = 0; column < width; column += k.columns) {
          k.multiply(strip, packed + column * words, words, columns - column, out + column, width,
                     block > 0);
        }
        if (block == blocks - 1) {
          for (int64_t i = 0; i < height; ++i) finish(row + i, out + i * width);
        }
      }
    }
  }

 private:
  const Kernels& kernels_;
  Buffer<Word> left_, right_;
  Buffer<float> sums_;
};

}  // namespace pyzsl::cpu
