// The bindings of pyzsl._C.cuda over the stand-in. Its one device has the CPU's index, -1.
#include <pybind11/pybind11.h>

#include "cuda/bindings.cpp"
#include "machine.h"

namespace pyzsl::cuda {

std::string obstacle(int) { return ""; }

// So few that small problems take the paths of those that fill a GPU.
int multiprocessors(int) { return 2; }

}  // namespace pyzsl::cuda

PYBIND11_MODULE(stand_in, m) {
  pyzsl::cuda::bind(m);
  m.def("allow", [](const pybind11::list& tensors) {
    std::vector<machine::Rows> allowed;
    for (const pybind11::handle tensor : tensors) {
      const auto field = [&](int i) { return tensor[pybind11::int_(i)].cast<uintptr_t>(); };
      allowed.push_back({field(0), field(1), field(2), field(3)});
    }
    machine::allow(std::move(allowed));
  });
}
