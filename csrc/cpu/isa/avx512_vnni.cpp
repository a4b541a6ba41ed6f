#include "cpu/isa/avx512_vnni.h"

namespace pyzsl::cpu {
namespace {

struct Avx512Int16 : Avx512 {
  static constexpr int kPerWord = 2;
  static constexpr bool kInt16 = true;

  static PYZSL_INLINE Floats dot(Floats a, Floats b, Floats sums) {
    return Floats(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
  }
  static PYZSL_INLINE Floats shrink(Floats a, int16_t share) {
    return Floats(_mm512_mulhrs_epi16(__m512i(a), _mm512_set1_epi16(share)));
  }
};

}  // namespace

constinit const SearchKernels kVnniInt8 = search_kernels_of<NarrowPanels<Avx512Vnni>>();
constinit const SearchKernels kVnniInt16 = search_kernels_of<NarrowPanels<Avx512Int16>>();
constinit const PrototypeKernels kVnniPrototypes =
    prototype_kernels_of<NarrowPanels<Avx512Vnni>, 8>();

}  // namespace pyzsl::cpu
