cmake_minimum_required(VERSION 3.18)
project(pyzsl LANGUAGES CXX)

option(PYZSL_NATIVE_TESTS "Build the C++ test program instead of the Python module" OFF)
option(PYZSL_CUDA "Build the CUDA kernels if there is an nvcc that can" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Each instruction set is compiled with flags of its own, and must stay in its own object file.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(OpenMP REQUIRED)

add_library(pyzsl_cpu STATIC
  csrc/cpu/backward.cpp
  csrc/cpu/cells.cpp
  csrc/cpu/dispatch.cpp
  csrc/cpu/estimates.cpp
  csrc/cpu/forward.cpp
  csrc/cpu/generator.cpp
  csrc/cpu/network.cpp
  csrc/cpu/panels.cpp
  csrc/cpu/prototypes.cpp
  csrc/cpu/queries.cpp
  csrc/cpu/reduce.cpp
  csrc/cpu/ridge.cpp
  csrc/cpu/rounding.cpp
  csrc/cpu/scorer.cpp
  csrc/cpu/screen.cpp
  csrc/cpu/search.cpp
  csrc/cpu/shortlist.cpp
  csrc/cpu/sieve.cpp
  csrc/cpu/team.cpp
  csrc/cpu/weights.cpp)
target_include_directories(pyzsl_cpu PUBLIC csrc)
target_link_libraries(pyzsl_cpu PUBLIC OpenMP::OpenMP_CXX)
# Only the multiply-adds that the source spells out are fused. The backward pass relies on
# recomputing each logit to the bit.
target_compile_options(pyzsl_cpu PUBLIC -ffp-contract=off -Wall -Wextra)

function(add_instruction_set name)
  target_sources(pyzsl_cpu PRIVATE csrc/cpu/isa/${name}.cpp)
  set_source_files_properties(csrc/cpu/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-tile knows_amx)
  if(knows_amx)
    add_instruction_set(amx ${avx512} -mavx512bf16 -mavx512vnni -mamx-tile -mamx-bf16 -mamx-int8)
    target_compile_definitions(pyzsl_cpu PRIVATE PYZSL_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()

if(PYZSL_NATIVE_TESTS)
  add_executable(test_kernels
    tests/native/operations.cpp
    tests/native/prototypes.cpp
    tests/native/search.cpp
    tests/native/shortcuts.cpp
    tests/native/test_kernels.cpp)
  target_link_libraries(test_kernels PRIVATE pyzsl_cpu)
else()
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_C
    csrc/bindings/operations.cpp
    csrc/bindings/prototypes.cpp
    csrc/bindings/search.cpp
    csrc/bindings/shortlist.cpp
    csrc/module.cpp)
  target_link_libraries(_C PRIVATE pyzsl_cpu)
  if(PYZSL_CUDA)
    include(csrc/cuda/cuda.cmake)
  endif()
  install(TARGETS _C DESTINATION pyzsl)
endif()
