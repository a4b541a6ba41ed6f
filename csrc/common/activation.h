// The generator's activations and their derivatives. T is float or a vector of floats, and `Math`
// gives `splat`, `fma`, `abs`, `max`, `exp` and `exp2` for it.
// Every comparison is written so that a NaN passes through.
#pragma once

#include "common/inline.h"

namespace pyzsl {

enum class Activation { sigmoid, identity, relu, tanh, leaky_relu, elu, gelu, gelu_tanh, silu };

// Whether it may follow a generator's last layer.
constexpr bool ends_generator(Activation activation) {
  return activation == Activation::sigmoid || activation == Activation::identity ||
         activation == Activation::relu || activation == Activation::tanh;
}

// `value` times the leaky ReLU's slope at `input`: the function itself, and its backward step.
template <class T>
PYZSL_INLINE T leak(T value, T input, float negative_slope) {
  return input > 0.0f ? value : value * negative_slope;
}

template <class T>
PYZSL_INLINE T leaky_relu(T input, float negative_slope) {
  return leak(input, input, negative_slope);
}

// By Horner's rule, from the highest power down.
template <class Math, class T, class... Terms>
PYZSL_INLINE T polynomial(T x, float highest, Terms... terms) {
  T sum = Math::splat(highest);
  ((sum = Math::fma(sum, x, Math::splat(terms))), ...);
  return sum;
}

template <class Math, class T>
PYZSL_INLINE T sigmoid(T input) {
  return 1.0f / (1.0f + Math::exp(-input));
}

// exp(x) - 1 for x <= 0. Near zero the subtraction would cancel, and Taylor's series takes over.
template <class Math, class T>
PYZSL_INLINE T exp_minus_one(T x) {
  const T rest = polynomial<Math>(x, 1.0f / 40320, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24,
                                  1.0f / 6, 0.5f);
  return x > -0.5f ? Math::fma(rest, x * x, x) : Math::exp(x) - 1.0f;
}

// Beyond this, the normal distribution's tail is below 1e-9 and counts as nothing.
constexpr float kNormalReach = 6;

// P(N > a) for a standard normal N and a from 0 to kNormalReach. The exponent is a minimax fit
// that leaves a relative error under 1e-7 up to a = 1, and a * P off by under 5e-8 everywhere.
template <class Math, class T>
PYZSL_INLINE T normal_tail(T a) {
  return Math::exp2(polynomial<Math>(a, -1.56934971e-06f, 2.52156078e-05f, -0.000123537495f,
                                     -0.000277181243f, 0.00723215472f, -0.0526025482f,
                                     -0.459176987f, -1.15110826f, -1.0f));
}

// x P(N < x) = relu(x) - |x| P(N > |x|)
template <class Math, class T>
PYZSL_INLINE T gelu(T x) {
  const T size = Math::abs(x), a = size > kNormalReach ? T{} : size;
  return Math::fma(-a, normal_tail<Math>(a), Math::max(x, T{}));
}

template <class Math, class T>
PYZSL_INLINE T gelu_slope(T x) {
  constexpr float kPeakDensity = 0.398942280f;
  const T a = Math::abs(x);
  const T near = normal_tail<Math>(a) - a * kPeakDensity * Math::exp(a * a * -0.5f);
  const T at_minus_a = a > kNormalReach ? T{} : near;
  return x > 0.0f ? 1.0f - at_minus_a : at_minus_a;
}

// SiLU and GELU's tanh form are both x sigmoid(logit). Beyond this logit the sigmoid counts as 0
// or 1, which gives the right limits and keeps subnormal numbers out of the products.
constexpr float kLogitReach = 40;

template <class Math, class T>
PYZSL_INLINE T gated(T x, T logit) {
  return logit < -kLogitReach ? T{} : x / (1.0f + Math::exp(-logit));
}

// `growth` is x times the logit's derivative.
template <class Math, class T>
PYZSL_INLINE T gated_slope(T logit, T growth) {
  const T odds = Math::exp(-logit), gate = 1.0f / (1.0f + odds);
  const T near = gate + growth * gate * (odds * gate);
  return logit < -kLogitReach ? T{} : logit > kLogitReach ? gate : near;
}

// The logit of GELU's tanh form is x (kGeluLinear + kGeluCubic x^2).
constexpr float kGeluLinear = 1.59576912f, kGeluCubic = kGeluLinear * 0.044715f;

// `parameter` is the leaky ReLU's negative slope, or ELU's alpha.
template <class Math, class T>
PYZSL_INLINE T activate(Activation activation, T input, float parameter = 0) {
  switch (activation) {
    case Activation::sigmoid:
      return sigmoid<Math>(input);
    case Activation::relu:
      return input < 0.0f ? T{} : input;
    case Activation::tanh: {
      const T below = exp_minus_one<Math>(Math::abs(input) * -2.0f);
      return (input > 0.0f ? -below : below) / (2.0f + below);
    }
    case Activation::leaky_relu:
      return leaky_relu(input, parameter);
    case Activation::elu:
      return input > 0.0f ? input : exp_minus_one<Math>(input) * parameter;
    case Activation::gelu:
      return gelu<Math>(input);
    case Activation::gelu_tanh:
      return gated<Math>(input, input * (input * input * kGeluCubic + kGeluLinear));
    case Activation::silu:
      return gated<Math>(input, input);
    default:
      return input;
  }
}

// Carries `gradient` back through an activation that may end a generator, given its output.
template <class T>
PYZSL_INLINE T activate_backward(Activation activation, T output, T gradient) {
  if (activation == Activation::sigmoid) return gradient * output * (1.0f - output);
  if (activation == Activation::relu) return output <= 0.0f ? T{} : gradient;
  if (activation == Activation::tanh) return gradient * (1.0f - output * output);
  return gradient;
}

// Carries `gradient` back through any activation, given its input.
template <class Math, class T>
PYZSL_INLINE T activate_backward_at(Activation activation, T input, float parameter, T gradient) {
  switch (activation) {
    case Activation::leaky_relu:
      return leak(gradient, input, parameter);
    case Activation::elu:
      return input > 0.0f ? gradient : gradient * parameter * (exp_minus_one<Math>(input) + 1.0f);
    case Activation::gelu:
      return gradient * gelu_slope<Math>(input);
    case Activation::gelu_tanh: {
      const T cubic = input * input * kGeluCubic;
      return gradient *
             gated_slope<Math>(input * (cubic + kGeluLinear), input * (cubic * 3.0f + kGeluLinear));
    }
    case Activation::silu:
      return gradient * gated_slope<Math>(input, input);
    default:
      return activate_backward(activation, activate<Math>(activation, input), gradient);
  }
}

}  // namespace pyzsl
