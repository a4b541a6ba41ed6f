#pragma once

#include <immintrin.h>

#include "cpu/isa/table.h"

namespace pyzsl::cpu {
namespace {

// 24 sums, 4 weights and a broadcast in the 32 registers. A block is half of a 1 MB L2 cache.
struct Avx512 {
  using Floats = VectorOf<float, 16>::type;
  static constexpr int kRows = 6, kVectors = 4, kPerWord = 1, kBlockColumns = 256;

  static PYZSL_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static PYZSL_INLINE bool all_less(Floats a, Floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ) == 0xffff;
  }

  static PYZSL_INLINE Floats load_first(const float* source, int count) {
    return _mm512_maskz_loadu_ps((1u << count) - 1, source);
  }
  static PYZSL_INLINE __m256i load_first(const uint16_t* source, int count) {
    return _mm256_maskz_loadu_epi16((1u << count) - 1, source);
  }
  static PYZSL_INLINE void store_first(void* out, Floats vector, int count) {
    _mm512_mask_storeu_ps(out, (1u << count) - 1, vector);
  }
};

// The search drops classes between panels, so it takes half as many outputs at a time.
template <class Isa>
struct NarrowPanels : Isa {
  static constexpr int kRows = 8, kVectors = 2;
};

}  // namespace
}  // namespace pyzsl::cpu
