# Stands in for the pybind11 package in bench/gpu.py. Torch ships its headers, but not this file.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

function(pybind11_add_module name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_HEADERS})
endfunction()
