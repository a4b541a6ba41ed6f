// pyzsl._C. Python allocates every output; see pyzsl/_C.pyi for the arguments.
#include "bindings/call.h"
#include "cpu/dispatch.h"
#include "cuda/bindings.h"
#include "exit.h"

PYBIND11_MODULE(_C, m) {
  pyzsl::park_threads_at_exit();
  pyzsl::cpu::bind_search(m);
  pyzsl::cpu::bind_shortlist(m);
  m.def("instruction_sets", pyzsl::cpu::instruction_sets);
  m.def("instruction_set", pyzsl::cpu::instruction_set);
  m.def("set_instruction_set", pyzsl::cpu::set_instruction_set);
  pyzsl::cpu::bind_operations(m);
  pyzsl::cpu::bind_prototypes(m);
#ifdef PYZSL_WITH_CUDA
  pyzsl::cuda::bind(m.def_submodule("cuda"));
#endif
}
