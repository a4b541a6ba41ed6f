#pragma once

#include <pybind11/pybind11.h>

namespace pyzsl::cuda {

void bind(pybind11::module_ m);

}  // namespace pyzsl::cuda
