#include "cpu/isa/avx512.h"

namespace pyzsl::cpu {

constinit const Kernels kAvx512 = kernels_of<Avx512, NarrowPanels<Avx512>>();

}  // namespace pyzsl::cpu
