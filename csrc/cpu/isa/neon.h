#pragma once

#include <arm_neon.h>

#include "cpu/isa/table.h"

namespace pyzsl::cpu {
namespace {

// 20 sums, 4 weights and 5 broadcasts in the 32 registers.
struct Neon {
  using Floats = VectorOf<float, 4>::type;
  static constexpr int kRows = 5, kVectors = 4, kPerWord = 1, kBlockColumns = 128;

  static PYZSL_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static PYZSL_INLINE bool all_less(Floats a, Floats b) { return vminvq_u32(vcltq_f32(a, b)); }
};

}  // namespace
}  // namespace pyzsl::cpu
