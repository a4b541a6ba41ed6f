// The kernels of the pruned search. See trials.h for each contract.
#pragma once

#include "cpu/isa/product_kernels.h"
#include "cpu/isa/scan_kernel.h"
#include "cpu/isa/sieve_kernels.h"
#include "cpu/isa/step_kernels.h"

namespace pyzsl::cpu {

// An Isa with kPerWord = 4 gives a `dot` of unsigned 7-bit and signed 8-bit numbers, whose sums
// are 32-bit integers. One with `kInt16` gives the same for signed 16-bit numbers. One with
// `kTileRows` has a matrix unit, and multiplies so many trials at once by `multiply_tiles`.
template <class Isa>
struct SearchKernelsOf {
  using S = Simd<Isa>;
  using P = ProductKernels<Isa>;
  using Floats = typename S::Floats;
  using Bits = typename S::Bits;
  static constexpr int kLanes = S::kLanes, kRows = Isa::kRows, kVectors = Isa::kVectors;
  static constexpr bool kInt8 = Isa::kPerWord == 4, kInt16 = requires { Isa::kInt16; };
  static constexpr bool kIntegers = kInt8 || kInt16;
  static constexpr bool kTiles = requires { Isa::kTileRows; };
  static constexpr float kRound = 0x1.8p23f;  // adding it leaves the integer in the lowest bits

  static constexpr int rows_at_once() {
    if constexpr (kTiles) return Isa::kTileRows;
    return kRows;
  }

  static PYZSL_INLINE Floats read(const float* row, int offset, int count) {
    return S::template read<Dtype::float32>(row, offset, count);
  }

  static void encode(const float* sample, const float* klass, int count, float slope,
                     float* scratch, Trial& out) {
    if constexpr (kInt8) {
      quantise(sample, klass, count, slope, scratch, out);
    } else if constexpr (kInt16) {
      const float length = round_to_step(sample, klass, count, slope, out);
      const float room = out.step * kHiddenLength;
      if (length < room && 2 * length > room) return;
      // The least step covers squares that underflow. One that overflows gives NaN.
      out.step = length * (1 / kHiddenLength) + 0 * length + 1e-20f;
      round_to_step(sample, klass, count, slope, out);
    } else {
      S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
        P::encode_row(count, out.hidden(), [&](int offset, int n) PYZSL_LAMBDA {
          return leaky(read(sample, offset, n) + read(klass, offset, n));
        });
      });
    }
  }

  // Returns the row's length. Lane i of word vector w holds the numbers (2 w + j) kLanes + i.
  static PYZSL_INLINE float round_to_step(const float* sample, const float* klass, int count,
                                          float slope, Trial& out) {
    const Floats factor = S::splat(1 / out.step);
    Floats squares[2] = {};
    S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
      S::template steps<2 * kLanes>(count, [&](int i, int n) PYZSL_LAMBDA {
        Bits levels[2];
        PYZSL_UNROLL for (int j = 0; j < 2; ++j) {
          const int at = j * kLanes;
          const Floats v = leaky(read(sample, i + at, n - at) + read(klass, i + at, n - at));
          squares[j] = Isa::fma(v, v, squares[j]);
          levels[j] = Bits(Isa::fma(v, factor, S::splat(kRound)));
        }
        S::store(out.hidden() + i / 2, Floats((levels[0] & 0xffff) | levels[1] << 16));
      });
    });
    return __builtin_sqrtf(S::sum(squares[0] + squares[1]));
  }

  // Seven bits, because AVX2 adds two products in 16. Lane i of word vector w holds the numbers
  // (4 w + j) kLanes + i for j = 0 to 3, which needs no shuffle.
  static PYZSL_INLINE void quantise(const float* sample, const float* klass, int count, float slope,
                                    float* hidden, Trial& out) {
    Floats low[2] = {}, high[2] = {}, total{};
    S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
      S::template steps<4 * kLanes>(count, [&](int i, int n) PYZSL_LAMBDA {
        Floats v[4];
        PYZSL_UNROLL for (int j = 0; j < 4; ++j) {
          const int at = j * kLanes;
          v[j] = leaky(read(sample, i + at, n - at) + read(klass, i + at, n - at));
          S::store(hidden + i + at, v[j]);
          low[j / 2] = S::min(low[j / 2], v[j]);
          high[j / 2] = S::max(high[j / 2], v[j]);
        }
        total += (v[0] + v[1]) + (v[2] + v[3]);
      });
    });
    const auto larger = [](Floats a, Floats b) PYZSL_LAMBDA { return S::max(a, b); };
    const float least = -S::fold(-S::min(low[0], low[1]), larger);
    const float range = S::fold(S::max(high[0], high[1]), larger) - least + 1e-30f;
    out.step = range * (1.0f / 127);
    out.low = least + 0 * S::sum(total);  // min and max pass over a NaN, and this does not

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
                                                 const char* fetch,
                                                 Floats (&out)[kRows][kVectors]) {
    const Word* rows[kRows];
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = strip[row]->hidden();
    const int64_t stride = panel.fetch_stride;
    const auto left = [&](int row, int64_t k) PYZSL_LAMBDA {
      if (row == 0) __builtin_prefetch(fetch + k * stride);
      return rows[row] + k;
    };
    Floats sums[kRows][kVectors];
    P::sum_products(left, panel.weights, panel.depth, sums);
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) out[row][v] = sums[row][v];
    }
  }

  // Calls visit(first, height, outputs) for each strip of trials. outputs(row, v) is a vector of
  // them, with their bias.
  template <class Visit>
  static PYZSL_INLINE void for_each_product(Trial* const* trials, int count, const Panel& panel,
                                            Visit visit) {
    const char* fetch = panel.fetch ? panel.fetch : reinterpret_cast<const char*>(&panel);
    Floats block[rows_at_once() / kRows][kRows][kVectors];
    for (int first = 0; first < count; first += kRows) {
      const int height = count - first < kRows ? count - first : kRows;
      Trial* strip[kRows];
      for (int row = 0; row < kRows; ++row) strip[row] = trials[first + (row < height ? row : 0)];
      auto& sums = block[first % rows_at_once() / kRows];
      if (first % rows_at_once() == 0) {
        if constexpr (kTiles) {
          Isa::multiply_tiles(trials + first, count - first, panel, fetch,
                              reinterpret_cast<float*>(block));
        } else {
          multiply(strip, panel, fetch, sums);
        }
        fetch += panel.depth * panel.fetch_stride;
      }
      visit(first, height, [&](int row, int v) PYZSL_LAMBDA {
        const Trial& trial = *strip[row];
        const int at = v * kLanes;
        Floats product = sums[row][v];
        if constexpr (kIntegers) {
          product = __builtin_convertvector(typename S::Ints(product), Floats) * trial.step;
          if constexpr (kInt8) {
            product = Isa::fma(S::load(panel.totals + at), S::splat(trial.low), product);
          }
          product *= S::load(panel.steps + at);
        }
        return product + S::load(panel.bias + at);
      });
    }
  }

  static void project(Trial* const* trials, int count, const Panel& panel, View<float> out) {
    for_each_product(trials, count, panel, [&](int first, int height, auto outputs) PYZSL_LAMBDA {
      for (int row = 0; row < height; ++row) {
        float* place = out[first + row] + panel.first;
        PYZSL_UNROLL for (int v = 0; v < kVectors; ++v)
            S::store(place + v * kLanes, outputs(row, v));
      }
    });
  }

  // A trial's sums over some outputs, in vectors.
  template <bool kSquared>
  struct Sums {
    Floats distance{}, x_length{}, length{};

    // Only the first `count` lanes of `output` count. The others of `x` are zero.
    PYZSL_INLINE void add(Floats output, Floats x, int count) {
      if constexpr (kSquared) {
        const Floats error = S::first(count, output - x, 0);
        distance = Isa::fma(error, error, distance);
      } else {
        output = S::first(count, output, 0);
        distance = Isa::fma(output, -x, distance);
        x_length = Isa::fma(x, x, x_length);
        length = Isa::fma(output, output, length);
      }
    }

    PYZSL_INLINE void add_to(Trial& trial) const {
      trial.distance += S::sum(distance);
      if constexpr (!kSquared) {
        trial.x_length += S::sum(x_length);
        trial.length += S::sum(length);
      }
    }
  };

  static void compare(const float* outputs, int count, Metric metric, Trial& trial) {
    const auto with = [&](auto sums) PYZSL_LAMBDA {
      S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
        sums.add(S::load(outputs + i, n), S::load(trial.x + i, n), n);
      });
      sums.add_to(trial);
    };
    metric == Metric::sqeuclidean ? with(Sums<true>{}) : with(Sums<false>{});
  }

  template <bool kSquared>
  static PYZSL_INLINE void measure(Trial** trials, int count, const Panel& panel,
                                   Activation activation, int columns) {
    for_each_product(trials, count, panel, [&](int first, int height, auto outputs) PYZSL_LAMBDA {
      constexpr int kPadded = (kRows + S::kSummed - 1) / S::kSummed * S::kSummed;
      Floats distances[kPadded] = {};
      for (int row = 0; row < (kSquared ? kRows : height); ++row) {
        Trial& trial = *trials[first + (row < height ? row : 0)];
        Sums<kSquared> sums;
        PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int at = v * kLanes;
          sums.add(activate<S>(activation, outputs(row, v)),
                   read(trial.x + panel.first, at, columns - at), columns - at);
        }
        distances[row] = sums.distance;
        if constexpr (!kSquared) sums.add_to(trial);
      }
      if constexpr (kSquared) {
        float totals[kPadded + kLanes];
        for (int row = 0; row < kRows; row += S::kSummed)
          S::store(totals + row, S::sum_each(distances + row));
        for (int row = 0; row < height; ++row) trials[first + row]->distance += totals[row];
      }
    });
  }

  // Whatever the other outputs are, cos^2 <= max(p, 0)^2 / length + 1 - x_length, where p is the
  // product so far (Cauchy-Schwarz). The slack covers the rounding of the sums.
  static PYZSL_INLINE bool cannot_reach_cosine(const Trial& trial) {
    constexpr float kSlack = 2e-5f;
    const float product = trial.distance > 0 ? 0 : trial.distance;
    const float needed = trial.limit * trial.limit - (1 - trial.x_length) - kSlack;
    return (trial.limit < 0) & (product * product < needed * trial.length);
  }

  template <class Lost>
  static PYZSL_INLINE int drop(Trial** trials, int count, Lost lost) {
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      Trial* trial = trials[i];
      trials[i] = trials[kept];
      trials[kept] = trial;
      kept += !lost(*trial);
    }
    return kept;
  }

  // Dropping stands apart from measuring, whose next strip would otherwise wait for the sums.
  static int advance(Trial** trials, int count, const Panel& panel, Activation activation,
                     Metric metric) {
    if (metric != Metric::sqeuclidean) {
      measure<false>(trials, count, panel, activation, panel.columns);
      if (metric == Metric::dot) return count;  // any one output can still decide a dot product
      return drop(trials, count,
                  [](const Trial& t) PYZSL_LAMBDA { return cannot_reach_cosine(t); });
    }
    if (panel.columns < P::kColumns) {
      measure<true>(trials, count, panel, activation, panel.columns);
    } else if (activation == Activation::identity) {
      measure<true>(trials, count, panel, Activation::identity, P::kColumns);
    } else if (activation == Activation::sigmoid) {
      measure<true>(trials, count, panel, Activation::sigmoid, P::kColumns);
    } else {
      measure<true>(trials, count, panel, activation, P::kColumns);
    }
    return drop(trials, count, [](const Trial& t) PYZSL_LAMBDA { return t.distance > t.limit; });
  }
};

template <class Isa>
constexpr SearchKernels search_kernels_of() {
  using Search = SearchKernelsOf<Isa>;
  return {.rows = Search::rows_at_once(),
          .columns = ProductKernels<Isa>::kColumns,
          .per_word = Isa::kPerWord,
          .spacing = Search::kIntegers ? Search::kLanes : 1,
          .depth_step = Search::kIntegers || Search::kTiles ? Search::kLanes : 1,
          .integers = Search::kIntegers,
          .encode = Search::encode,
          .advance = Search::advance,
          .compare = Search::compare,
          .round = Search::kInt16 ? Search::round_to_step : nullptr,
          .sift = SieveKernels<Isa>::sift,
          .project = Search::project,
          .scan = ScanKernel<Isa>::scan,
          .affine = StepKernels<Isa>::affine,
          .combine = StepKernels<Isa>::combine,
          .activate = StepKernels<Isa>::activate,
          .normalize = StepKernels<Isa>::normalize};
}

}  // namespace pyzsl::cpu
