#pragma once

#include "cpu/isa/avx512.h"

namespace pyzsl::cpu {
namespace {

struct Avx512Vnni : Avx512 {
  static constexpr int kPerWord = 4;

  static PYZSL_INLINE Floats dot(Floats weights, Floats hidden, Floats sums) {
    return Floats(_mm512_dpbusd_epi32(__m512i(sums), __m512i(hidden), __m512i(weights)));
  }
};

}  // namespace
}  // namespace pyzsl::cpu
