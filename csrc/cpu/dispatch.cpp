#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif
#ifdef PYZSL_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace pyzsl::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* float32;
  const Kernels* bfloat16;  // float32's, which widen while packing, if there are no dot products
  const SearchKernels* int8;
  const PrototypeKernels* prototypes;
  const SearchKernels* int16 = nullptr;
  const SearchKernels* bfloat16_search = &bfloat16->search;
};

#ifdef PYZSL_AMX
// Linux lends the tiles only to a process that asks. See its Documentation/arch/x86/xstate.rst.
bool may_use_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    const SearchKernels* int8 = vnni ? &kVnniInt8 : &kAvx2Int8;
    const PrototypeKernels* prototypes = vnni ? &kVnniPrototypes : &kAvx2Prototypes;
    const SearchKernels* int16 = vnni ? &kVnniInt16 : nullptr;
    if (__builtin_cpu_supports("avx512bf16")) {
#ifdef PYZSL_AMX
      if (vnni && may_use_amx()) {
        sets.push_back({"amx", &kAvx512, &kAvx512Bf16, &kAmxInt8, prototypes, int16, &kAmxBf16});
      }
#endif
      sets.push_back({"avx512_bf16", &kAvx512, &kAvx512Bf16, int8, prototypes, int16});
    }
    sets.push_back({"avx512", &kAvx512, &kAvx512, int8, prototypes, int16});
  }
  if (avx2) sets.push_back({"avx2", &kAvx2, &kAvx2, &kAvx2Int8, &kAvx2Prototypes, &kAvx2Int16});
#elif defined(__aarch64__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  sets.push_back({"neon", &kNeon, &kNeon, dot ? &kNeonDotInt8 : &kPortableInt8,
                  dot ? &kNeonDotPrototypes : &kPortablePrototypes});
#endif
  sets.push_back({"portable", &kPortable, &kPortable, &kPortableInt8, &kPortablePrototypes});
  return sets;
}

// Never destroyed: a daemon thread may still read it while the process exits.
const std::vector<InstructionSet>& available = *new std::vector(detect());
std::atomic<size_t> chosen = 0;

size_t index_of(const std::string& name) {
  std::string names;
  for (size_t i = 0; i < available.size(); ++i) {
    if (name == available[i].name) return i;
    names += (i ? ", " : "") + std::string(available[i].name);
  }
  throw std::invalid_argument("this CPU runs " + names + ", but not '" + name + "'");
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return available[chosen].name; }

void set_instruction_set(const std::string& name) { chosen = index_of(name); }

const Kernels& kernels_for(Dtype weight) {
  const InstructionSet& set = available[chosen];
  return weight == Dtype::bfloat16 ? *set.bfloat16 : *set.float32;
}

bool has_int16(const std::string& name) { return available[index_of(name)].int16; }

const SearchKernels& search_kernels_for(const std::string& name, const std::string& precision) {
  const InstructionSet& set = available[index_of(name)];
  if (precision == "int8") return *set.int8;
  if (precision == "int16") {
    if (!set.int16) throw std::invalid_argument(name + " has no int16 kernels");
    return *set.int16;
  }
  return precision == "bfloat16" ? *set.bfloat16_search : set.float32->search;
}

const PrototypeKernels& prototype_kernels_for(const std::string& name) {
  return *available[index_of(name)].prototypes;
}

}  // namespace pyzsl::cpu
