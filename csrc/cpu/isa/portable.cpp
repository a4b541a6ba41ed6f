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

struct PortableInt8 : Portable {
  static constexpr int kPerWord = 4;

  static PYZSL_INLINE Floats dot(Floats weights, Floats hidden, Floats sums) {
    using Ints = VectorOf<int32_t, 4>::type;
    using Bits = VectorOf<uint32_t, 4>::type;
    Bits total = Bits(sums);
    PYZSL_UNROLL for (int bit = 0; bit < 32; bit += 8) {
      total += Bits(Ints(Bits(weights) << (24 - bit)) >> 24) * (Bits(hidden) >> bit & 0xff);
    }
    return Floats(total);
  }
};

}  // namespace

constinit const Kernels kPortable = kernels_of<Portable>();
constinit const SearchKernels kPortableInt8 = search_kernels_of<PortableInt8>();
constinit const PrototypeKernels kPortablePrototypes = prototype_kernels_of<PortableInt8>();

}  // namespace pyzsl::cpu
