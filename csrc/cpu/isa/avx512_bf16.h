#pragma once

#include "cpu/isa/avx512.h"

namespace pyzsl::cpu {
namespace {

struct Avx512Bf16 : Avx512 {
  static constexpr int kPerWord = 2;

  static PYZSL_INLINE Floats dot(Floats a, Floats b, Floats c) {
    return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
  }
  static PYZSL_INLINE Floats narrow(Floats low, Floats high) {
    return Floats(_mm512_cvtne2ps_pbh(high, low));
  }
};

}  // namespace
}  // namespace pyzsl::cpu
