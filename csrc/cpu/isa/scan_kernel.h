// One query against many panels. See trials.h for the contract.
#pragma once

#include "cpu/isa/simd.h"

namespace pyzsl::cpu {

template <class Isa>
struct ScanKernel {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes, kVectors = Isa::kVectors, kColumns = kVectors * kLanes;
  // Panels that are taken together, so that eight sums hide each other's latency.
  static constexpr int kTogether = (8 + kVectors - 1) / kVectors;

  template <int kPanels>
  static PYZSL_INLINE void scan_some(Trial& trial, const Panel& first, int64_t offset,
                                     int64_t stride, const float* lengths, float weight,
                                     float* out) {
    Floats sums[kPanels][kVectors] = {};
    const Word* weights = first.weights + offset;
    for (int k = 0; k < first.depth; ++k, weights += kColumns) {
      float word;
      __builtin_memcpy(&word, trial.hidden() + k, sizeof word);
      const Floats query = S::splat(word);
      PYZSL_UNROLL for (int p = 0; p < kPanels; ++p) {
        PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats own = Floats(S::load(weights + p * stride + v * kLanes));
          if constexpr (Isa::kPerWord == 1) {
            sums[p][v] = Isa::fma(own, query, sums[p][v]);
          } else {
            sums[p][v] = Isa::dot(own, query, sums[p][v]);
          }
        }
      }
    }
    const Floats low = S::splat(trial.low), step = S::splat(trial.step),
                 against = S::splat(-weight);
    PYZSL_UNROLL for (int p = 0; p < kPanels; ++p) {
      PYZSL_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t head = offset + p * stride + v * kLanes, at = p * kColumns + v * kLanes;
        Floats product = sums[p][v];
        if constexpr (Isa::kPerWord == 4) {
          product = __builtin_convertvector(typename S::Ints(product), Floats) * step;
          product =
              Isa::fma(S::load(first.totals + head), low, product) * S::load(first.steps + head);
        }
        S::store(out + at, Isa::fma(S::load(lengths + at), against, product));
      }
    }
  }

  static void scan(Trial& trial, const Panel& first, int64_t stride, int count,
                   const float* lengths, float weight, float* out) {
    for (int64_t done = 0; done < count;) {
      const int64_t at = done * kColumns;
      if (count - done >= kTogether) {
        scan_some<kTogether>(trial, first, done * stride, stride, lengths + at, weight, out + at);
        done += kTogether;
      } else {
        scan_some<1>(trial, first, done++ * stride, stride, lengths + at, weight, out + at);
      }
    }
  }
};

}  // namespace pyzsl::cpu
