// The generator's activations and their derivatives. T is float or a vector of floats.
// Every comparison is written so that a NaN passes through.
#pragma once

#include "common/inline.h"

namespace pyzsl {

enum class Activation { sigmoid, identity, relu };

// `value` times the leaky ReLU's slope at `input`: the function itself, and its backward step.
template <class T>
PYZSL_INLINE T leak(T value, T input, float negative_slope) {
  return input > 0.0f ? value : value * negative_slope;
}

template <class T>
PYZSL_INLINE T leaky_relu(T input, float negative_slope) {
  return leak(input, input, negative_slope);
}

template <class Math, class T>
PYZSL_INLINE T activate(Activation activation, T input) {
  if (activation == Activation::sigmoid) return 1.0f / (1.0f + Math::exp(-input));
  if (activation == Activation::relu) return input < 0.0f ? T{} : input;
  return input;
}

// Carries `gradient` back through the activation, given the activation's output.
template <class T>
PYZSL_INLINE T activate_backward(Activation activation, T output, T gradient) {
  if (activation == Activation::sigmoid) return gradient * output * (1.0f - output);
  if (activation == Activation::relu) return output <= 0.0f ? T{} : gradient;
  return gradient;
}

}  // namespace pyzsl
