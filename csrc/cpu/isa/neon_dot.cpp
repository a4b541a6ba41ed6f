#include "cpu/isa/neon.h"

namespace pyzsl::cpu {
namespace {

struct NeonDot : Neon {
  static constexpr int kPerWord = 4;

  // Seven unsigned bits are also a signed byte.
  static PYZSL_INLINE Floats dot(Floats weights, Floats hidden, Floats sums) {
    return Floats(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(hidden)));
  }
};

}  // namespace

constinit const SearchKernels kNeonDotInt8 = search_kernels_of<NeonDot>();
constinit const PrototypeKernels kNeonDotPrototypes = prototype_kernels_of<NeonDot>();

}  // namespace pyzsl::cpu
