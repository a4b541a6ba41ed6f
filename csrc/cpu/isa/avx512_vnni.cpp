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

constinit const SearchKernels kVnniInt8 = search_kernels_of<NarrowPanels<Avx512Vnni>>();
constinit const PrototypeKernels kVnniPrototypes =
    prototype_kernels_of<NarrowPanels<Avx512Vnni>, 8>();

}  // namespace pyzsl::cpu
