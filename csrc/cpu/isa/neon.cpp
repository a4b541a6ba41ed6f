#include "cpu/isa/neon.h"

namespace pyzsl::cpu {

constinit const Kernels kNeon = kernels_of<Neon>();

}  // namespace pyzsl::cpu
