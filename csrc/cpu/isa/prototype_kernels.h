// The kernels that search a table of prototypes. See bounds.h for each contract.
//
// All but the product of bytes is in double precision, whose range holds any product of float32
// numbers. So no table is too large, too small or too far from the origin.
#pragma once

#include "cpu/bounds.h"
#include "cpu/isa/product_kernels.h"

namespace pyzsl::cpu {

// For an Isa with kPerWord = 4.
template <class Isa>
struct PrototypeKernelsOf {
  using S = Simd<Isa>;
  using P = ProductKernels<Isa>;
  static constexpr int kRows = Isa::kRows, kColumns = P::kColumns, kLanes = S::kLanes / 2;
  using Doubles = typename VectorOf<double, kLanes>::type;
  using Lanes = std::make_integer_sequence<int, kLanes>;

  // Spelled out by lane, from which compilers make one instruction.
  template <class T, int... kLane>
  static PYZSL_INLINE Doubles widen(const T* source, std::integer_sequence<int, kLane...>) {
    return Doubles{static_cast<double>(source[kLane])...};
  }

  template <int... kLane>
  static PYZSL_INLINE Doubles fma(Doubles a, Doubles b, Doubles c,
                                  std::integer_sequence<int, kLane...>) {
#ifdef __FP_FAST_FMA
    return Doubles{__builtin_fma(a[kLane], b[kLane], c[kLane])...};
#else
    return a * b + c;
#endif
  }

  static PYZSL_INLINE Doubles load(const void* source) {
    Doubles vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
  }

  static PYZSL_INLINE double sum(Doubles vector) {
    double lanes[kLanes];
    __builtin_memcpy(lanes, &vector, sizeof vector);
    PYZSL_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      PYZSL_UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  }

  // Each step in depth fetches `pace` more bytes from `ahead` on. Out of line, so that the rows'
  // addresses get the registers.
  static __attribute__((noinline)) void multiply(const Word* const (&strip)[kRows],
                                                 const Word* bytes, int depth, const char* ahead,
                                                 int64_t pace, int32_t (&out)[kRows][kColumns]) {
    const Word* rows[kRows];
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) rows[row] = strip[row];
    const auto left = [&](int row, int64_t k) PYZSL_LAMBDA {
      if (row == 0) __builtin_prefetch(ahead + k * pace, 0, 2);
      return rows[row] + k;
    };
    typename S::Floats sums[kRows][Isa::kVectors];
    P::sum_products(left, bytes, depth, sums);
    PYZSL_UNROLL for (int row = 0; row < kRows; ++row) {
      PYZSL_UNROLL for (int v = 0; v < Isa::kVectors; ++v) {
        S::store(out[row] + v * S::kLanes, sums[row][v]);
      }
    }
  }

  static PYZSL_INLINE void bound_row(const RoundedSample& sample, const int32_t* products,
                                     const Word* head, const double* priors, float* out) {
    PYZSL_UNROLL for (int at = 0; at < kColumns; at += kLanes) {
      const auto row = [&](int i) PYZSL_LAMBDA { return load(head + 2 * (i * kColumns + at)); };
      Doubles total = row(0) * widen(products + at, Lanes{}) * sample.step + sample.constant;
      PYZSL_UNROLL for (int i = 0; i < kBoundTerms; ++i) total += row(1 + i) * sample.terms[i];
      // Rounded as the logit will be, which keeps their order.
      using Narrow = typename VectorOf<float, kLanes>::type;
      const Narrow bounds = __builtin_convertvector(total + load(priors + at), Narrow);
      __builtin_memcpy(out + at, &bounds, sizeof bounds);
    }
  }

  static void bound(const RoundedSample* const* samples, int count, const Word* panel, int depth,
                    const double* priors, const Word* next, View<float> out) {
    // The strips share the fetching evenly, so that memory is busy throughout.
    const int64_t size = sizeof(Word) * (kPanelHeadWords + depth) * kColumns;
    const int64_t share = size / ceil_div(count, kRows);
    const auto* ahead = reinterpret_cast<const char*>(next ? next : panel);
    for (int first = 0; first < count; first += kRows, ahead += share) {
      const int height = count - first < kRows ? count - first : kRows;
      const Word* strip[kRows];
      for (int row = 0; row < kRows; ++row) {
        strip[row] = samples[first + (row < height ? row : 0)]->words;
      }
      int32_t products[kRows][kColumns];
      multiply(strip, panel + kPanelHeadWords * kColumns, depth, ahead, share / depth, products);
      for (int row = 0; row < height; ++row) {
        const RoundedSample sample = *samples[first + row];
        bound_row(sample, products[row], panel, priors, out[first + row]);
      }
    }
  }

  template <Metric kMetric, int kSamples>
  static PYZSL_INLINE void measure_as(const double* const* samples, int count,
                                      const float* prototype, int64_t width, double* out) {
    const double* x[kSamples];
    PYZSL_UNROLL for (int i = 0; i < kSamples; ++i) x[i] = samples[i < count ? i : 0];
    Doubles sums[kSamples][2] = {}, squares[2] = {};
    const auto add = [&](const float* numbers, int64_t at) PYZSL_LAMBDA {
      PYZSL_UNROLL for (int v = 0; v < 2; ++v) {
        const Doubles p = widen(numbers + v * kLanes, Lanes{});
        if constexpr (kMetric == Metric::cosine) squares[v] = fma(p, p, squares[v], Lanes{});
        PYZSL_UNROLL for (int i = 0; i < kSamples; ++i) {
          const Doubles own = load(x[i] + at + v * kLanes);
          sums[i][v] = kMetric == Metric::sqeuclidean ? fma(p - own, p - own, sums[i][v], Lanes{})
                                                      : fma(p, own, sums[i][v], Lanes{});
        }
      }
    };
    int64_t at = 0;
    for (; at + 2 * kLanes <= width; at += 2 * kLanes) add(prototype + at, at);
    if (at < width) {
      float padded[2 * kLanes];
      S::store(padded, S::load(prototype + at, width - at));
      add(padded, at);
    }
    double factor = kMetric == Metric::sqeuclidean ? 1 : -1;
    if constexpr (kMetric == Metric::cosine) {
      const double length = __builtin_sqrt(sum(squares[0] + squares[1]));
      factor /= length < kLeastLength ? kLeastLength : length;
    }
    PYZSL_UNROLL for (int i = 0; i < kSamples; ++i) {
      if (i < count) out[i] = factor * sum(sums[i][0] + sums[i][1]);
    }
  }

  template <Metric kMetric>
  static void measure_by(const double* const* samples, int count, const float* prototype,
                         int64_t width, double* out) {
    if (count == 1) return measure_as<kMetric, 1>(samples, count, prototype, width, out);
    measure_as<kMetric, kMeasuredTogether>(samples, count, prototype, width, out);
  }

  static void measure(Metric metric, const double* const* samples, int count,
                      const float* prototype, int64_t width, double* out) {
    const auto chosen = metric == Metric::sqeuclidean ? measure_by<Metric::sqeuclidean>
                        : metric == Metric::cosine    ? measure_by<Metric::cosine>
                                                      : measure_by<Metric::dot>;
    chosen(samples, count, prototype, width, out);
  }
};

// Every `dot` takes samples of seven bits. One that takes eight halves their rounding error.
template <class Isa, int kBits = 7>
constexpr PrototypeKernels prototype_kernels_of() {
  using Of = PrototypeKernelsOf<Isa>;
  return {.columns = Of::kColumns,
          .levels = (1 << kBits) - 1,
          .bound = Of::bound,
          .measure = Of::measure};
}

}  // namespace pyzsl::cpu
