// The kernels of the pruned search. See kernels.h for each contract.
#pragma once

#include "cpu/isa/product_kernels.h"

namespace pyzsl::cpu {

// An Isa with kPerWord = 4 gives a `dot` of unsigned 7-bit and signed 8-bit numbers, whose sums
// are 32-bit integers.
template <class Isa>
struct SearchKernelsOf {
  using S = Simd<Isa>;
  using P = ProductKernels<Isa>;
  using Floats = typename S::Floats;
  using Bits = typename S::Bits;
  static constexpr int kLanes = S::kLanes, kRows = Isa::kRows, kVectors = Isa::kVectors;
  static constexpr bool kIntegers = Isa::kPerWord == 4;

  static void encode(const float* sample, Run klass, int count, float slope, float* scratch,
                     Trial& out) {
    if constexpr (kIntegers) {
      quantise(sample, klass, count, slope, scratch, out);
    } else {
      S::with_dtype(klass.dtype, [&](auto dtype) PYZSL_LAMBDA {
        S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
          P::encode_row(count, out.hidden(), [&](int offset, int n) PYZSL_LAMBDA {
            return leaky(S::template hidden_input<dtype.value>(sample, klass, offset, n));
          });
        });
      });
    }
  }

  // Seven bits, because AVX2 adds two products in 16. Lane i of word vector w holds the numbers
  // (4 w + j) kLanes + i for j = 0 to 3, which needs no shuffle.
  static PYZSL_INLINE void quantise(const float* sample, Run klass, int count, float slope,
                                    float* hidden, Trial& out) {
    Floats low[2] = {}, high[2] = {}, total{};
    S::with_dtype(klass.dtype, [&](auto dtype) PYZSL_LAMBDA {
      S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
        S::template steps<4 * kLanes>(count, [&](int i, int n) PYZSL_LAMBDA {
          Floats v[4];
          PYZSL_UNROLL for (int j = 0; j < 4; ++j) {
            const int at = j * kLanes;
            v[j] = leaky(S::template hidden_input<dtype.value>(sample, klass, i + at, n - at));
            S::store(hidden + i + at, v[j]);
            low[j / 2] = S::min(low[j / 2], v[j]);
            high[j / 2] = S::max(high[j / 2], v[j]);
          }
          total += (v[0] + v[1]) + (v[2] + v[3]);
        });
      });
    });
    const auto larger = [](Floats a, Floats b) PYZSL_LAMBDA { return S::max(a, b); };
    const float least = -S::fold(-S::min(low[0], low[1]), larger);
    const float range = S::fold(S::max(high[0], high[1]), larger) - least + 1e-30f;
    out.step = range * (1.0f / 127);
    out.low = least + 0 * S::sum(total);  // min and max pass over a NaN, and this does not

    constexpr float kRound = 0x1.8p23f;  // leaves the integer in the lowest byte
    const Floats factor = S::splat(127 / range);
    for (int i = 0; i < count; i += 4 * kLanes) {
      Bits words = Bits{} - (0x4b400000u + (0x4b400000u << 8));
      PYZSL_UNROLL for (int j = 0; j < 4; ++j) {
        const Floats above = S::load(hidden + i + j * kLanes) - least;
        words += Bits(Isa::fma(above, factor, S::splat(kRound))) << 8 * j;
      }
      S::store(out.hidden() + i / 4, Floats(words));
    }
  }

  // Out of line, so that the rows' addresses get the registers.
  static __attribute__((noinline)) void multiply(Trial* const (&strip)[kRows], const Panel& panel,
                                                 Floats (&out)[kRows][kVectors]) {
    const Word* rows[kRows];
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = strip[row]->hidden();
    Floats sums[kRows][kVectors];
    P::sum_products([&](int row, int64_t k) PYZSL_LAMBDA { return rows[row] + k; }, panel.weights,
                    panel.depth, sums);
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) out[row][v] = sums[row][v];
    }
  }

  static PYZSL_INLINE float squared_error(const Trial& trial, const Floats (&sums)[kVectors],
                                          const Panel& panel, Activation activation, int columns) {
    Floats total{};
    PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int at = v * kLanes;
      Floats product = sums[v];
      if constexpr (kIntegers) {
        product = __builtin_convertvector(typename S::Ints(product), Floats) * trial.step;
        product = Isa::fma(S::load(panel.totals + at), S::splat(trial.low), product);
        product *= S::load(panel.steps + at);
      }
      const Floats output = activate<S>(activation, product + S::load(panel.bias + at));
      const Floats x = S::template read<Dtype::float32>(trial.x + panel.first, at, columns - at);
      const Floats error = S::first(columns - at, output - x, 0);
      total = Isa::fma(error, error, total);
    }
    return S::sum(total);
  }

  static PYZSL_INLINE int advance_as(Trial** trials, int count, const Panel& panel,
                                     Activation activation, int columns) {
    int kept = 0;
    for (int first = 0; first < count; first += kRows) {
      const int height = count - first < kRows ? count - first : kRows;
      Trial* strip[kRows];
      for (int row = 0; row < kRows; ++row) strip[row] = trials[first + (row < height ? row : 0)];
      Floats sums[kRows][kVectors];
      multiply(strip, panel, sums);
      for (int row = 0; row < height; ++row) {
        Trial& trial = *strip[row];
        trial.distance += squared_error(trial, sums[row], panel, activation, columns);
      }
    }
    // Apart from the loop above, whose next strip would otherwise wait for these sums.
    for (int i = 0; i < count; ++i) {
      Trial* trial = trials[i];
      trials[i] = trials[kept];
      trials[kept] = trial;
      kept += !(trial->distance > trial->limit);
    }
    return kept;
  }

  static int advance(Trial** trials, int count, const Panel& panel, Activation activation) {
    if (panel.columns < P::kColumns) {
      return advance_as(trials, count, panel, activation, panel.columns);
    }
    return advance_as(trials, count, panel, activation, P::kColumns);
  }
};

template <class Isa>
constexpr SearchKernels search_kernels_of() {
  using Search = SearchKernelsOf<Isa>;
  return {.rows = Isa::kRows,
          .columns = ProductKernels<Isa>::kColumns,
          .per_word = Isa::kPerWord,
          .spacing = Search::kIntegers ? Search::kLanes : 1,
          .encode = Search::encode,
          .advance = Search::advance};
}

}  // namespace pyzsl::cpu
