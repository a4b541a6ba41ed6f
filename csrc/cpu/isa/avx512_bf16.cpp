#include "cpu/isa/avx512_bf16.h"

namespace pyzsl::cpu {

constinit const Kernels kAvx512Bf16 = kernels_of<Avx512Bf16, NarrowPanels<Avx512Bf16>>();

}  // namespace pyzsl::cpu
