// The kernel of the sieve. See trials.h for its contract.
#pragma once

#include "cpu/isa/simd.h"

namespace pyzsl::cpu {

// Each lane is a class, so that nothing has to be summed across a vector.
template <class Isa>
struct SieveKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  // Two vectors share each weight where there are 32 registers for their sums.
  static constexpr int kLanes = S::kLanes, kVectors = kLanes == 16 ? 2 : 1;

  template <class Leaky>
  static PYZSL_INLINE void sift_vectors(const float* sample, const float* terms, int64_t count,
                                        Leaky leaky, const float* weights, const float* offsets,
                                        float* out) {
    Floats sums[kSieveDirections][kVectors];
    PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) sums[d][v] = Floats{};
    }
    for (int64_t k = 0; k < count; ++k, terms += kSieveBlock, weights += kSieveDirections) {
      Floats hidden[kVectors];
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
        hidden[v] = leaky(S::splat(sample[k]) + S::load(terms + v * kLanes));
      }
      PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
        PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[d][v] = Isa::fma(S::splat(weights[d]), hidden[v], sums[d][v]);
        }
      }
    }
    PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
      Floats distance{};
      PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
        const Floats part = sums[d][v] + offsets[d];
        distance = Isa::fma(part, part, distance);
      }
      S::store(out + v * kLanes, distance);
    }
  }

  static void sift(const float* sample, const float* terms, int64_t count, float slope,
                   const float* weights, const float* offsets, float* out) {
    S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
      for (int i = 0; i < kSieveBlock; i += kVectors * kLanes) {
        sift_vectors(sample, terms + i, count, leaky, weights, offsets, out + i);
      }
    });
  }
};

}  // namespace pyzsl::cpu
