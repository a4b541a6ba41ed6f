// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/bounds.h"
#include "cpu/kernels.h"

namespace pyzsl::cpu {

// The sets that this CPU can run, fastest first.
std::vector<std::string> instruction_sets();

std::string instruction_set();
void set_instruction_set(const std::string& name);

const Kernels& kernels_for(Dtype weight);

// Packed panels suit one instruction set, so their user names it. `precision` is "float32",
// "bfloat16", "int8" or "int16". Only a set in which int16 outruns float32 has it.
bool has_int16(const std::string& set);
const SearchKernels& search_kernels_for(const std::string& set, const std::string& precision);
const PrototypeKernels& prototype_kernels_for(const std::string& set);

}  // namespace pyzsl::cpu
