# Adds the CUDA kernels to the target _C, if there is an nvcc that can compile them.
include(CheckLanguage)

set(here ${CMAKE_CURRENT_LIST_DIR})
if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
# CMake can ask nvcc for C++20 only from 3.25.2 on.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
# One pass of the front end serves both cards, and the driver compiles its PTX for later ones.
set(cards "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]")

# An nvcc that is too old, or that rejects the host compiler, fails one of these two checks.
check_language(CUDA)
set(unusable TRUE)
if(CMAKE_CUDA_COMPILER)
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  execute_process(
    COMMAND ${CMAKE_CUDA_COMPILER} ${host} ${cards} -std=c++17 -I${here}/..
      -c ${here}/runtime.cu -o ${CMAKE_CURRENT_BINARY_DIR}/cuda_probe.o
    RESULT_VARIABLE unusable)
endif()
if(unusable)
  message(STATUS "Building without CUDA: it needs nvcc 11.8 or later, and a compiler that it accepts")
  return()
endif()

enable_language(CUDA)
add_library(pyzsl_cuda STATIC ${here}/distance.cu ${here}/rank.cu ${here}/runtime.cu)
set_target_properties(pyzsl_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
target_include_directories(pyzsl_cuda PUBLIC ${here}/..)
target_compile_options(pyzsl_cuda PRIVATE ${cards})
# A sigmoid then takes two special-function instructions. The product only loses its subnormals.
set_source_files_properties(${here}/distance.cu PROPERTIES COMPILE_OPTIONS --use_fast_math)
# A logit has to be rounded before its peak is subtracted, or the peak's own term would not be 1.
set_source_files_properties(${here}/rank.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

target_sources(_C PRIVATE ${here}/bindings.cpp)
target_compile_definitions(_C PRIVATE PYZSL_WITH_CUDA)
target_link_libraries(_C PRIVATE pyzsl_cuda)
