// Vector arithmetic for any instruction set, on the compiler's vector types.
//
// An `Isa` gives the vector type `Floats`, `fma`, `all_less`, its register tile and its block
// width. It may give masked `load_first` and `store_first`, and x86's `larger` and `smaller`. Files
// in this folder are compiled with that set's flags. They declare their Isa in an unnamed namespace
// and call no library function, so that none of their code can be shared by the linker.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/kernels.h"

#define PYZSL_UNROLL _Pragma("GCC unroll 32")
#define PYZSL_LAMBDA __attribute__((always_inline))

namespace pyzsl::cpu {

template <class T, int kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kLanes)));
};

template <class Isa>
struct Simd : Isa {
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  template <class T>
  using Vector = typename VectorOf<T, kLanes>::type;
  using Bits = Vector<uint32_t>;
  using Ints = Vector<int32_t>;
  using Lanes = std::make_integer_sequence<int, kLanes>;

  // Copies bits and does no arithmetic, because `value` may hold a pair of bfloat16.
  template <int... kLane>
  static PYZSL_INLINE Floats splat(float value, std::integer_sequence<int, kLane...>) {
    return Floats{(static_cast<void>(kLane), value)...};
  }
  static PYZSL_INLINE Floats splat(float value) { return splat(value, Lanes{}); }

  // Reads `count` numbers, or a full vector if there are more. The other lanes are zero.
  template <class T>
  static PYZSL_INLINE Vector<T> load(const T* source, int count = kLanes) {
    Vector<T> vector;
    if (count >= kLanes) {
      __builtin_memcpy(&vector, source, sizeof vector);
      return vector;
    }
    if constexpr (requires { Isa::load_first(source, count); }) {
      return Vector<T>(Isa::load_first(source, count));
    }
    T padded[kLanes] = {};
    for (int i = 0; i < count; ++i) padded[i] = source[i];
    __builtin_memcpy(&vector, padded, sizeof vector);
    return vector;
  }

  static PYZSL_INLINE void store(void* out, Floats vector, int count = kLanes) {
    if (count >= kLanes) {
      __builtin_memcpy(out, &vector, sizeof vector);
    } else if constexpr (requires { Isa::store_first(out, vector, count); }) {
      Isa::store_first(out, vector, count);
    } else {
      const Floats copy = vector;
      __builtin_memcpy(out, &copy, count * sizeof(float));
    }
  }

  static PYZSL_INLINE void add_to(float* out, Floats vector, int count) {
    store(out, load(out, count) + vector, count);
  }

  // `count` numbers of a run, from `offset` on, as float32.
  template <Dtype kDtype>
  static PYZSL_INLINE Floats read(const void* run, int offset, int count) {
    if (count <= 0) return Floats{};
    if constexpr (kDtype == Dtype::float32) {
      return load(static_cast<const float*>(run) + offset, count);
    } else {
      const Bits bits = extend(load(static_cast<const uint16_t*>(run) + offset, count), Lanes{});
      if constexpr (kDtype == Dtype::bfloat16) return Floats(bits << 16);
      const Bits magnitude = bits & 0x7fff;
      const Bits normal = (magnitude << 13) + ((127 - 15) << 23);
      const Bits special = normal | 0x7f800000;
      const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
      const Bits wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
      return Floats(wide | (bits >> 15 << 31));
    }
  }

  template <class Narrow, int... kLane>
  static PYZSL_INLINE Bits extend(Narrow narrow, std::integer_sequence<int, kLane...>) {
    return Bits{narrow[kLane]...};
  }

  // The first `count` lanes of `vector`, and `other` in the rest.
  static PYZSL_INLINE Floats first(int count, Floats vector, float other) {
    return count >= kLanes ? vector : lane_numbers(Lanes{}) < count ? vector : splat(other);
  }

  template <int... kLane>
  static PYZSL_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }

  // Interleaves the low (kHalf = 0) or the high halves of two vectors.
  template <int kHalf, int... kLane>
  static PYZSL_INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...);
#else
    return __builtin_shuffle(a, b, Ints{(kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...});
#endif
  }
  static PYZSL_INLINE Floats zip_low(Floats a, Floats b) { return zip<0>(a, b, Lanes{}); }
  static PYZSL_INLINE Floats zip_high(Floats a, Floats b) { return zip<1>(a, b, Lanes{}); }

  // Each round rotates the bits of (row, lane) by one, so log2(lanes) rounds swap the two.
  static PYZSL_INLINE void transpose_square(Floats (&rows)[kLanes]) {
    PYZSL_UNROLL for (int round = 1; round < kLanes; round *= 2) {
      Floats next[kLanes];
      PYZSL_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
        next[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
        next[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
      }
      PYZSL_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
    }
  }

  static PYZSL_INLINE Floats max(Floats kept_if_nan, Floats other) {
    if constexpr (requires { Isa::larger(other, other); }) return Isa::larger(other, kept_if_nan);
    return other > kept_if_nan ? other : kept_if_nan;
  }

  static PYZSL_INLINE Floats min(Floats kept_if_nan, Floats other) {
    if constexpr (requires { Isa::smaller(other, other); }) return Isa::smaller(other, kept_if_nan);
    return other < kept_if_nan ? other : kept_if_nan;
  }

  template <class Combine>
  static PYZSL_INLINE float fold(Floats vector, Combine combine) {
    PYZSL_UNROLL for (int round = 1; round < kLanes; round *= 2) {
      vector = combine(zip_low(vector, vector), zip_high(vector, vector));
    }
    return vector[0];
  }

  static PYZSL_INLINE float sum(Floats vector) {
    return fold(vector, [](Floats a, Floats b) PYZSL_LAMBDA { return a + b; });
  }

  template <int... kLane>
  static PYZSL_INLINE Floats upper_half(Floats vector, std::integer_sequence<int, kLane...>) {
    return Floats{vector[kLane | kLanes / 2]...};
  }

  // The `sum` of each of kSummed vectors, in the first lanes. It overwrites them.
  static constexpr int kSummed = kLanes < 8 ? kLanes : 8;
  static PYZSL_INLINE Floats sum_each(Floats* vectors) {
    PYZSL_UNROLL for (int count = kSummed / 2; count > 0; count /= 2) {
      PYZSL_UNROLL for (int i = 0; i < count; ++i) {
        const Floats a = vectors[i], b = vectors[i + count];
        vectors[i] = zip_low(a, b) + zip_high(a, b);
      }
    }
    return kLanes == kSummed ? vectors[0] : vectors[0] + upper_half(vectors[0], Lanes{});
  }

  static PYZSL_INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7fffffff); }

  // 2^(x factor) = 2^n 2^r with |r| <= 1/2, where the minimax polynomial is off by under 1e-7.
  // n must lie within +-126.
  static PYZSL_INLINE Floats exp2(Floats x, float factor = 1) {
    constexpr float kRound = 0x1.8p23f + 127;  // leaves n's biased exponent in the lowest bits
    const Floats shifted = Isa::fma(x, splat(factor), splat(kRound));
    const Floats r = Isa::fma(x, splat(factor), kRound - shifted);
    const Floats series = polynomial<Simd>(r, 0.00132647271f, 0.00967151265f, 0.0555073374f,
                                           0.240222421f, 0.693146978f, 1.0f);
    return series * Floats(Bits(shifted) << 23);
  }

  // x is held within +-80, so that neither the result nor its reciprocal is subnormal.
  static PYZSL_INLINE Floats exp(Floats x) {
    constexpr float kLog2E = 1.44269504f;
    return exp2(min(max(x, splat(-80.0f)), splat(80.0f)), kLog2E);
  }

  // Calls body(offset, count) for each full step, where count is a constant, and for the rest.
  template <int kStep = kLanes, class Body>
  static PYZSL_INLINE void steps(int count, Body body) {
    int offset = 0;
    for (; offset + kStep <= count; offset += kStep) body(offset, kStep);
    if (offset < count) body(offset, count - offset);
  }

  // Calls body with the type as a compile-time constant.
  template <class Body>
  static PYZSL_INLINE void with_dtype(Dtype dtype, Body body) {
    if (dtype == Dtype::float32) return body(std::integral_constant<Dtype, Dtype::float32>{});
    if (dtype == Dtype::bfloat16) return body(std::integral_constant<Dtype, Dtype::bfloat16>{});
    return body(std::integral_constant<Dtype, Dtype::float16>{});
  }

  // Calls body with the leaky ReLU, which for the usual slopes needs no comparison and blend.
  template <class Body>
  static PYZSL_INLINE void with_leaky_relu(float slope, Body body) {
    if (slope > 0 && slope <= 1) {
      body([slope](Floats input) PYZSL_LAMBDA { return max(input, input * slope); });
    } else {
      body([slope](Floats input) PYZSL_LAMBDA { return leaky_relu(input, slope); });
    }
  }

  // Calls body with `value` as a compile-time constant, if it is among those listed.
  template <auto... kListed, class Value, class Body>
  static PYZSL_INLINE bool with_one_of(Value value, Body body) {
    return ((value == kListed && (body(std::integral_constant<Value, kListed>{}), true)) || ...);
  }

  // Calls body with the activation as a function of a vector, so that no loop holds the choice.
  template <class Body>
  static PYZSL_INLINE void with_activation(Activation activation, float parameter, Body body) {
    using A = Activation;
    if (activation == A::leaky_relu) return with_leaky_relu(parameter, body);
    with_one_of<A::identity, A::relu, A::gelu, A::sigmoid, A::tanh, A::elu, A::gelu_tanh, A::silu>(
        activation, [&](auto constant) PYZSL_LAMBDA {
          body([parameter](Floats input) PYZSL_LAMBDA {
            return activate<Simd>(decltype(constant)::value, input, parameter);
          });
        });
  }

  template <Dtype kDtype>
  static PYZSL_INLINE Floats hidden_input(const float* sample, Run klass, int offset, int count) {
    return read<Dtype::float32>(sample, offset, count) + read<kDtype>(klass.data, offset, count);
  }
};

}  // namespace pyzsl::cpu
