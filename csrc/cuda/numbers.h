// Numbers as they lie in memory.
#pragma once

#include <type_traits>

#include "cuda/device.h"

namespace pyzsl::cuda {

constexpr int kWarp = 32;

// Aligned to its own size, so that one instruction moves it.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T item[kCount];
};

template <Dtype kDtype>
using Bits = std::conditional_t<kDtype == Dtype::float32, uint32_t, uint16_t>;

template <Dtype kDtype>
PYZSL_DEVICE float widen(Bits<kDtype> bits) {
  if constexpr (kDtype == Dtype::float16) {
    return from_float16(bits);
  } else {
    return from_bits(uint32_t{bits} << (32 - 8 * sizeof bits));
  }
}

template <class T>
PYZSL_DEVICE T load(const void* address) {
  return at(static_cast<const T*>(address));
}

template <class T>
PYZSL_DEVICE void store(void* address, T value) {
  at(static_cast<T*>(address)) = value;
}

}  // namespace pyzsl::cuda
