// The activations in double precision, from the C library.
#pragma once

#include <cmath>
#include <numbers>

#include "common/activation.h"

namespace pyzsl::test {

constexpr float kParameter = 0.25f;  // the leaky ReLU's slope, and ELU's alpha

constexpr Activation kHiddenActivations[] = {
    Activation::sigmoid, Activation::identity,   Activation::relu,
    Activation::tanh,    Activation::leaky_relu, Activation::elu,
    Activation::gelu,    Activation::gelu_tanh,  Activation::silu};

inline bool is_curved(Activation a) {
  return a != Activation::identity && a != Activation::relu && a != Activation::leaky_relu;
}

inline double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::tanh:
      return std::tanh(x);
    case Activation::leaky_relu:
      return x > 0 ? x : kParameter * x;
    case Activation::elu:
      return x > 0 ? x : kParameter * std::expm1(x);
    case Activation::gelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

// A difference quotient. It looks to the left, whose slope PyTorch takes at a kink.
inline double slope_of(Activation activation, double x) {
  if (x > 0 && (!is_curved(activation) || activation == Activation::elu)) return 1;
  const double step = 1e-7 * (1 + std::abs(x));
  return (activated(activation, x) - activated(activation, x - step)) / step;
}

}  // namespace pyzsl::test
