// The kernel of the sieve. See trials.h for its contract.
#pragma once

#include "cpu/isa/simd.h"

namespace pyzsl::cpu {

// Each lane is a class, so that nothing has to be summed across a vector. An Isa with `kInt16`
// gives `shrink`, which multiplies by share / 2^15 and rounds.
template <class Isa>
struct SieveKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  // Two vectors share each weight where there are 32 registers for their sums.
  static constexpr int kLanes = S::kLanes, kVectors = kLanes == 16 ? 2 : 1;
  static constexpr bool kInt16 = requires { Isa::kInt16; };

  template <class Hidden>
  static PYZSL_INLINE void sift_vectors(const float* sample, const float* terms, int64_t count,
                                        Hidden hidden_of, const float* weights, float unit,
                                        const float* offsets, float* out) {
    Floats sums[kSieveDirections][kVectors];
    PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) sums[d][v] = Floats{};
    }
    for (int64_t k = 0; k < count; ++k, terms += kSieveBlock, weights += kSieveDirections) {
      Floats hidden[kVectors];
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
        hidden[v] = hidden_of(S::splat(sample[k]), S::load(terms + v * kLanes));
      }
      PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
        PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kInt16) {
            sums[d][v] = Isa::dot(hidden[v], S::splat(weights[d]), sums[d][v]);
          } else {
            sums[d][v] = Isa::fma(S::splat(weights[d]), hidden[v], sums[d][v]);
          }
        }
      }
    }
    PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
      Floats distance{};
      PYZSL_UNROLL for (int d = 0; d < kSieveDirections; ++d) {
        Floats part = sums[d][v];
        if constexpr (kInt16) part = __builtin_convertvector(typename S::Ints(part), Floats) * unit;
        part += offsets[d];
        distance = Isa::fma(part, part, distance);
      }
      S::store(out + v * kLanes, distance);
    }
  }

  static void sift(const float* sample, const float* terms, int64_t count, float slope,
                   const float* weights, float unit, const float* offsets, float* out) {
    const auto with = [&](auto hidden_of) PYZSL_LAMBDA {
      for (int i = 0; i < kSieveBlock; i += kVectors * kLanes) {
        sift_vectors(sample, terms + i, count, hidden_of, weights, unit, offsets, out + i);
      }
    };
    if constexpr (kInt16) {
      using Halves = typename VectorOf<uint16_t, 2 * kLanes>::type;
      using Shorts = typename VectorOf<int16_t, 2 * kLanes>::type;
      const int16_t share = slope * 0x1p15f + 0.5f;
      with([=](Floats a, Floats b) PYZSL_LAMBDA {
        const auto sum = Shorts(Halves(a) + Halves(b)),
                   less = Shorts(Isa::shrink(Floats(sum), share));
        return Floats(sum > less ? sum : less);
      });
    } else {
      S::with_leaky_relu(slope, [&](auto leaky) PYZSL_LAMBDA {
        with([&](Floats a, Floats b) PYZSL_LAMBDA { return leaky(a + b); });
      });
    }
  }
};

}  // namespace pyzsl::cpu
