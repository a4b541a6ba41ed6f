// Stands in for csrc/cuda/device.h, so that the kernels run on the host. See machine.h.
#pragma once

#include <math.h>

#include <bit>

#include "cuda/ops.h"
#include "machine.h"

#define PYZSL_DEVICE inline
#define PYZSL_KERNEL(threads, resident)
#define PYZSL_UNROLL

namespace pyzsl::cuda {

using machine::block_index, machine::commit_copies, machine::copy_async, machine::sync_block,
    machine::thread_index;

template <class T>
T& shared_memory() {
  return *static_cast<T*>(machine::shared_memory());
}

template <class T>
T& at(T* address) {
  machine::check_access(address, sizeof(T));
  return *address;
}

template <int kPending>
void wait_copies() {
  machine::wait_copies(kPending);
}

inline void sync_warp() {
  machine::across_warp<int>(0, [](int* const*) {});
}

inline int first_voter(bool vote) {
  return machine::across_warp<int>(vote, [](int* const* lanes) {
    int first = -1;
    for (int lane = 31; lane >= 0; --lane) first = *lanes[lane] ? lane : first;
    for (int lane = 0; lane < 32; ++lane) *lanes[lane] = first;
  });
}

template <class T>
T shuffle_xor(T value, int mask) {
  struct Lane {
    T own, other;
    int mask;
  };
  const auto exchange = [](Lane* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->other = lanes[i ^ lanes[i]->mask]->own;
  };
  return machine::across_warp<Lane>({value, 0, mask}, exchange).other;
}

inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }

inline float from_float16(uint16_t bits) {
  const float size = (bits & 0x7c00) == 0x7c00 ? (bits & 0x3ff ? NAN : INFINITY)
                                               : from_bits((bits & 0x7fff) << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

inline uint32_t round_to_tf32(uint32_t bits) {
  return isfinite(from_bits(bits)) ? (bits + 0x1000) & ~0x1fffu : bits;
}

template <Precision kPrecision>
uint32_t round_to_16_bits(float value) {
  const uint32_t bits = to_bits(value), sign = bits >> 16 & 0x8000;
  if (isnan(value)) return 0x7fff;
  if (kPrecision == Precision::bfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  const int exponent = ilogbf(fmaxf(fabsf(value), 0x1p-14f));
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(value), 10 - exponent)));
}

template <Precision kPrecision>
uint32_t round_pair(float first, float second) {
  return round_to_16_bits<kPrecision>(first) | round_to_16_bits<kPrecision>(second) << 16;
}

// Also refuses bank conflicts.
inline void load_matrices(uint32_t (&out)[4], const void* row) {
  struct Lane {
    uint32_t* out;
    const uint32_t* row;
  };
  machine::check_access(row, 16);
  machine::across_warp<Lane>({out, static_cast<const uint32_t*>(row)}, [](Lane* const* lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      unsigned banks = 0;
      for (int i = 0; i < 8; ++i) {
        const uint32_t* words = lanes[8 * matrix + i]->row;
        banks |= 1 << reinterpret_cast<uintptr_t>(words) / 16 % 8;
        for (int word = 0; word < 4; ++word) lanes[4 * i + word]->out[matrix] = words[word];
      }
      if (banks != 0xff) machine::fail("a bank conflict in ldmatrix");
    }
  });
}

// The kernels follow the PTX manual's pictures of the fragments. So that one misreading cannot
// serve both sides, these are the strides of CUTLASS's SM80 MMA traits. They take the two digits
// of a lane, and the bits of a value's number, to an index in a column-major matrix.
struct Fragment {
  int lane_stride, value_strides[3];

  constexpr int index(int lane, int value) const {
    int sum = lane % 4 * lane_stride + lane / 4;
    for (int bit = 0; bit < 3; ++bit) sum += (value >> bit & 1) * value_strides[bit];
    return sum;
  }
};

template <Precision kPrecision>
float operand(const uint32_t* words, int value) {
  if (kPrecision == Precision::tf32) return from_bits(words[value] & ~0x1fffu);
  const uint16_t bits = words[value / 2] >> value % 2 * 16;
  return kPrecision == Precision::float16 ? from_float16(bits) : from_bits(uint32_t{bits} << 16);
}

template <Precision kPrecision>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Lane {
    float* sums;
    const uint32_t* a;
    uint32_t b[2];
  };
  machine::across_warp<Lane>({sums, a, {b0, b1}}, [](Lane* const* lanes) {
    constexpr bool kTf32 = kPrecision == Precision::tf32;
    constexpr int kK = kTf32 ? 8 : 16;
    constexpr Fragment kA = kTf32 ? Fragment{16, {8, 64}} : Fragment{32, {16, 8, 128}};
    constexpr Fragment kB = kTf32 ? Fragment{8, {32}} : Fragment{16, {8, 64}};
    constexpr Fragment kC{32, {16, 8}};
    float a[kK * 16], b[kK * 8], c[8 * 16] = {};
    for (int i = 0; i < 32; ++i) {
      for (int v = 0; v < kK / 2; ++v) a[kA.index(i, v)] = operand<kPrecision>(lanes[i]->a, v);
      for (int v = 0; v < kK / 4; ++v) b[kB.index(i, v)] = operand<kPrecision>(lanes[i]->b, v);
    }
    for (int n = 0; n < 8; ++n) {
      for (int k = 0; k < kK; ++k) {
        for (int m = 0; m < 16; ++m) c[16 * n + m] += a[16 * k + m] * b[8 * k + n];
      }
    }
    for (int i = 0; i < 32; ++i) {
      for (int v = 0; v < 4; ++v) lanes[i]->sums[v] += c[kC.index(i, v)];
    }
  });
}

template <class Arguments>
void launch(void (*kernel)(Arguments), int blocks, int threads, size_t shared_bytes, Stream,
            Arguments arguments) {
  machine::launch(blocks, threads, shared_bytes, [&] { kernel(arguments); });
}

}  // namespace pyzsl::cuda
