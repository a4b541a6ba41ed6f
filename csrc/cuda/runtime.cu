// What the driver says about a device.
#include "cuda/device.h"

namespace pyzsl::cuda {
namespace {

__global__ void probe() {}

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

}  // namespace

std::string obstacle(int device) try {
  int driver;
  check(cudaDriverGetVersion(&driver));
  if (driver == 0) return "there is no CUDA driver";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "the driver supports CUDA " + std::to_string(driver / 1000) +
           ", but pyzsl was built with CUDA " + std::to_string(CUDART_VERSION / 1000);
  }
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major < 8) {
    return "it needs compute capability 8 or later, but the GPU has " + std::to_string(major);
  }
  // A card that needs the PTX also needs a driver that can compile this toolkit's.
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, probe));
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

int multiprocessors(int device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

}  // namespace pyzsl::cuda
