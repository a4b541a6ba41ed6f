#include "cpu/isa/table.h"

namespace pyzsl::cpu {
namespace {

// The compiler maps four lanes to whatever every CPU of the target has, scalars if need be.
struct Portable {
  using Floats = VectorOf<float, 4>::type;
  static constexpr int kRows = 4, kVectors = 2, kPerWord = 1, kBlockColumns = 64;

  static PYZSL_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static PYZSL_INLINE bool all_less(Floats a, Floats b) {
    const auto less = a < b;
    return less[0] & less[1] & less[2] & less[3];
  }
};

}  // namespace

constinit const Kernels kPortable = kernels_of<Portable>();

}  // namespace pyzsl::cpu
