// Every CUDA primitive that the kernels use. The tests put a stand-in in this file's place, and
// so run the rest of this folder on the host.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/ops.h"

#define PYZSL_DEVICE __device__ __forceinline__
#define PYZSL_KERNEL(threads, resident) __global__ __launch_bounds__(threads, resident)
#define PYZSL_UNROLL _Pragma("unroll")

namespace pyzsl::cuda {

// The mask shows the compiler that this is not negative, which shortens every division.
PYZSL_DEVICE int thread_index() { return threadIdx.x & 1023; }
PYZSL_DEVICE int block_index() { return blockIdx.x; }

template <class T>
PYZSL_DEVICE T& shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return *reinterpret_cast<T*>(memory);
}

// An access that the stand-in checks for bounds and alignment.
template <class T>
PYZSL_DEVICE T& at(T* address) {
  return *address;
}

PYZSL_DEVICE void sync_block() { __syncthreads(); }
PYZSL_DEVICE void sync_warp() { __syncwarp(); }

// The lowest thread of the warp that votes true, or -1.
PYZSL_DEVICE int first_voter(bool vote) { return __ffs(__ballot_sync(~0u, vote)) - 1; }

template <class T>
PYZSL_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

PYZSL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes from global to shared memory.
PYZSL_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

PYZSL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups of this thread's own copies.
template <int kPending>
PYZSL_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Threads 8m to 8m + 7 name the 16-byte rows of matrix m. In out[m], thread t gets word t % 4 of
// row t / 4.
PYZSL_DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums [16, 8] += a [16, 32 bytes] times the transpose of b [8, 32 bytes], across the warp.
template <Precision kPrecision>
PYZSL_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define PYZSL_MMA(shape, type)                                                        \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kPrecision == Precision::bfloat16) PYZSL_MMA("m16n8k16", "bf16");
  if constexpr (kPrecision == Precision::float16) PYZSL_MMA("m16n8k16", "f16");
  if constexpr (kPrecision == Precision::tf32) PYZSL_MMA("m16n8k8", "tf32");
#undef PYZSL_MMA
}

PYZSL_DEVICE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
PYZSL_DEVICE uint32_t to_bits(float value) { return __float_as_uint(value); }

PYZSL_DEVICE float from_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

PYZSL_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(from_bits(bits)));
  return rounded;
}

// Two numbers rounded to 16 bits each, the first in the low half.
template <Precision kPrecision>
PYZSL_DEVICE uint32_t round_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kPrecision == Precision::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

// Leaves the stream's device current. Python's guard puts the earlier one back.
template <class Arguments>
void launch(void (*kernel)(Arguments), int blocks, int threads, size_t shared_bytes, Stream stream,
            Arguments arguments) {
  if (blocks == 0) return;
  check(cudaSetDevice(stream.device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  void* pointers[] = {&arguments};
  check(cudaLaunchKernel(kernel, blocks, threads, pointers, shared_bytes,
                         static_cast<cudaStream_t>(stream.handle)));
}

}  // namespace pyzsl::cuda
