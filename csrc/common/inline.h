#pragma once

// Shared code is always inlined. An out-of-line copy compiled for one instruction set could
// otherwise be the one that the linker keeps for all of them.
#ifdef __CUDACC__
#define PYZSL_INLINE __host__ __device__ __forceinline__
#else
#define PYZSL_INLINE inline __attribute__((always_inline))
#endif
