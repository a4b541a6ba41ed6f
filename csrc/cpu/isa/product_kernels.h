// The register-blocked microkernel and the packing of its operands. See kernels.h for each
// contract.
#pragma once

#include "cpu/isa/row_kernels.h"

namespace pyzsl::cpu {

// An Isa with kPerWord = 2 also gives `dot`, which multiplies pairs of bfloat16, and `narrow`,
// which rounds two vectors of float32 into one of such pairs.
template <class Isa>
struct ProductKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes, kRows = Isa::kRows, kVectors = Isa::kVectors;
  static constexpr int kColumns = kVectors * kLanes, kPerWord = Isa::kPerWord;
  static constexpr int kPerVector = kPerWord * kLanes;

  // The register tile. left(row, k) is the address of a word.
  template <int kUsed, class Left>
  static PYZSL_INLINE void sum_products(Left left, const Word* right, int depth,
                                        Floats (&sums)[kRows][kUsed]) {
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < kUsed; ++v) sums[row][v] = Floats{};
    }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k, right += kColumns) {
      Floats weights[kUsed];
      PYZSL_UNROLL for (int v = 0; v < kUsed; ++v) {
        weights[v] = Floats(S::load(right + v * kLanes));
      }
      PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
        float word;
        __builtin_memcpy(&word, left(row, k), sizeof word);
        const Floats broadcast = S::splat(word);
        PYZSL_UNROLL for (int v = 0; v < kUsed; ++v) {
          if constexpr (kPerWord == 1) {
            sums[row][v] = Isa::fma(weights[v], broadcast, sums[row][v]);
          } else {
            sums[row][v] = Isa::dot(weights[v], broadcast, sums[row][v]);
          }
        }
      }
    }
  }

  // Uses the fewest vectors that cover `columns`, so that a narrow panel costs less.
  template <int kUsed = kVectors>
  static void multiply(const Word* left, const Word* right, int depth, int columns, float* out,
                       int64_t out_stride, bool accumulate) {
    if constexpr (kUsed > 1) {
      if (columns <= (kUsed - 1) * kLanes) {
        return multiply<kUsed - 1>(left, right, depth, columns, out, out_stride, accumulate);
      }
    }
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < kUsed; ++v) {
        __builtin_prefetch(out + row * out_stride + v * kLanes, 1);
      }
    }
    Floats sums[kRows][kUsed];
    sum_products([&](int row, int64_t k) PYZSL_LAMBDA { return left + row * kLeftStride + k; },
                 right, depth, sums);
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < kUsed; ++v) {
        float* place = out + row * out_stride + v * kLanes;
        S::store(place, accumulate ? sums[row][v] + S::load(place) : sums[row][v]);
      }
    }
  }

  // One vector of words from `count` numbers, which read(offset, count) gives a vector at a time.
  template <class Read>
  static PYZSL_INLINE Floats words(int offset, int count, Read read) {
    if constexpr (kPerWord == 1) {
      return read(offset, count);
    } else {
      return Isa::narrow(read(offset, count), read(offset + kLanes, count - kLanes));
    }
  }

  template <class Read>
  static PYZSL_INLINE void encode_row(int count, Word* out, Read read) {
    S::template steps<kPerVector>(count, [&](int offset, int n) PYZSL_LAMBDA {
      S::store(out + offset / kPerWord, words(offset, n, read));
    });
  }

  static void encode(const float* values, int count, Word* out) {
    encode_row(count, out, [&](int offset, int n) PYZSL_LAMBDA {
      return S::template read<Dtype::float32>(values, offset, n);
    });
  }

  static void encode_hidden(const float* sample, Run klass, int count, Hidden hidden, Word* out) {
    if (hidden.activation == Activation::identity) hidden = {Activation::leaky_relu, 1};
    if (hidden.activation != Activation::leaky_relu) {
      // Beside these activations' arithmetic, a second pass over the L1 cache costs little.
      alignas(Floats) float values[kBlockDepth * kPerWord];
      RowKernels<Isa>::hidden(sample, klass, count, hidden, values);
      return encode(values, count, out);
    }
    S::with_dtype(klass.dtype, [&](auto dtype) PYZSL_LAMBDA {
      S::with_leaky_relu(hidden.parameter, [&](auto leaky) PYZSL_LAMBDA {
        encode_row(count, out, [&](int offset, int n) PYZSL_LAMBDA {
          return leaky(S::template hidden_input<dtype.value>(sample, klass, offset, n));
        });
      });
    });
  }

  static PYZSL_INLINE Word* place(Word* out, int64_t panel, int k, int column) {
    return out + column / kColumns * panel + k * kColumns + column % kColumns;
  }

  static void pack(Matrix source, Word* out, int64_t panel) {
    const int width = source.columns, padded = round_up(width, kColumns);
    S::with_dtype(source.dtype, [&](auto dtype) PYZSL_LAMBDA {
      for (int row = 0; row < source.rows; row += kPerWord) {
        for (int column = 0; column < padded; column += kLanes) {
          const auto read = [&](int at) PYZSL_LAMBDA {
            if (at >= source.rows) return Floats{};
            return S::template read<dtype.value>(source.at(at, 0).data, column, width - column);
          };
          Floats vector = read(row);
          if constexpr (kPerWord == 2) {
            const Floats next = read(row + 1);
            vector = Isa::narrow(S::zip_low(vector, next), S::zip_high(vector, next));
          }
          S::store(place(out, panel, row / kPerWord, column), vector);
        }
      }
    });
  }

  template <Dtype kDtype>
  static PYZSL_INLINE Floats read_words(const void* run, int offset, int count) {
    if (kPerWord == 2 && kDtype == Dtype::bfloat16 && count == kPerVector) {
      Floats vector;
      __builtin_memcpy(&vector, static_cast<const uint16_t*>(run) + offset, sizeof vector);
      return vector;
    }
    return words(offset, count,
                 [&](int at, int n) PYZSL_LAMBDA { return S::template read<kDtype>(run, at, n); });
  }

  static void pack_transposed(Matrix source, Word* out, int64_t panel) {
    const int padded = round_up(source.rows, kColumns);
    S::with_dtype(source.dtype, [&](auto dtype) PYZSL_LAMBDA {
      for (int column = 0; column < padded; column += kLanes) {
        const int live = source.rows - column;
        for (int offset = 0; offset < source.columns; offset += kPerVector) {
          const int count = source.columns - offset;
          Word* first = place(out, panel, offset / kPerWord, column);
          const auto read = [&](int i, int n) PYZSL_LAMBDA {
            return read_words<dtype.value>(source.at(column + i, 0).data, offset, n);
          };
          if (live >= kLanes && count >= kPerVector) {
            Floats square[kLanes];
            PYZSL_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(i, kPerVector);
            S::transpose_square(square);
            PYZSL_UNROLL for (int i = 0; i < kLanes; ++i) S::store(first + i * kColumns, square[i]);
          } else {
            Floats square[kLanes] = {};
            for (int i = 0; i < kLanes && i < live; ++i) square[i] = read(i, count);
            S::transpose_square(square);
            for (int i = 0; i < kLanes && i * kPerWord < count; ++i) {
              S::store(first + i * kColumns, square[i]);
            }
          }
        }
      }
    });
  }
};

}  // namespace pyzsl::cpu
