// The steps of a plan that work on one row. See trials.h for each contract.
#pragma once

#include "cpu/isa/simd.h"

namespace pyzsl::cpu {

template <class Isa>
struct StepKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;

  // The compiler vectorises it.
  static void affine(const float* row, View<const float> weight, const double* bias, float* out) {
    constexpr int64_t kBlock = 256;
    for (int64_t first = 0; first < weight.columns; first += kBlock) {
      const int64_t count = weight.columns - first < kBlock ? weight.columns - first : kBlock;
      double sums[kBlock];
      for (int64_t i = 0; i < count; ++i) sums[i] = bias[first + i];
      for (int64_t k = 0; k < weight.rows; ++k) {
        const double value = row[k];
        const float* weights = weight.data + k * weight.stride + first;
        for (int64_t i = 0; i < count; ++i) sums[i] += value * weights[i];
      }
      for (int64_t i = 0; i < count; ++i) out[first + i] = sums[i];
    }
  }

  static void combine(const float* row, const float* operand, int count, bool multiply,
                      float* out) {
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      const Floats a = S::load(row + i, n), b = S::load(operand + i, n);
      S::store(out + i, multiply ? a * b : a + b, n);
    });
  }

  static void activate(const float* row, int count, Activation activation, float parameter,
                       float* out) {
    S::with_activation(activation, parameter, [&](auto function) PYZSL_LAMBDA {
      S::steps(count, [&](int i, int n)
                          PYZSL_LAMBDA { S::store(out + i, function(S::load(row + i, n)), n); });
    });
  }

  // The variance is taken about the mean, so that an offset does not cancel.
  static void normalize(const float* row, int count, float eps, float* out) {
    Floats total{}, squares{};
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA { total += S::load(row + i, n); });
    const float mean = S::sum(total) / count;
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      const Floats offset = S::first(n, S::load(row + i, n) - mean, 0);
      squares = Isa::fma(offset, offset, squares);
    });
    const float factor = 1 / __builtin_sqrtf(S::sum(squares) / count + eps);
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      S::store(out + i, (S::load(row + i, n) - mean) * factor, n);
    });
  }
};

}  // namespace pyzsl::cpu
