// The work on rows before and after a product. See kernels.h for each contract.
#pragma once

#include "cpu/isa/simd.h"

namespace pyzsl::cpu {

template <class Isa>
struct RowKernels {
  using S = Simd<Isa>;
  using Floats = typename S::Floats;
  static constexpr int kLanes = S::kLanes;

  // Calls visit(output, x, n) on each vector of a counterfactual, of which n lanes count.
  template <class Visit>
  static PYZSL_INLINE void outputs(const float* product, const float* bias, const float* x,
                                   int count, Activation activation, float* generated,
                                   Visit visit) {
    using A = Activation;
    S::template with_one_of<A::sigmoid, A::identity, A::relu, A::tanh>(
        activation, [&](auto constant) PYZSL_LAMBDA {
          S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
            const Floats input = S::load(product + i, n) + S::load(bias + i, n);
            const Floats output = activate<S>(constant.value, input);
            if (generated) S::store(generated + i, output, n);
            visit(output, S::load(x + i, n), n);
          });
        });
  }

  static float distance(const float* product, const float* bias, const float* x, int count,
                        Activation activation, float* generated) {
    Floats total{};
    outputs(product, bias, x, count, activation, generated,
            [&](Floats output, Floats wanted, int n) PYZSL_LAMBDA {
              const Floats error = S::first(n, output - wanted, 0);
              total = Isa::fma(error, error, total);
            });
    return S::sum(total);
  }

  static Overlap similarity(const float* product, const float* bias, const float* x, int count,
                            Activation activation, float* generated) {
    Floats dot{}, squares{};
    outputs(product, bias, x, count, activation, generated,
            [&](Floats output, Floats wanted, int n) PYZSL_LAMBDA {
              output = S::first(n, output, 0);
              dot = Isa::fma(output, wanted, dot);
              squares = Isa::fma(output, output, squares);
            });
    return {S::sum(dot), S::sum(squares)};
  }

  struct PairGradients {
    Floats output, x;
  };

  // metric(output, x) gives the gradients of both.
  template <class MetricGradients>
  static PYZSL_INLINE void outputs_backward(float* generated, const float* x, int count,
                                            Activation activation, float* grad_x, float* grad_bias,
                                            MetricGradients metric) {
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      const Floats output = S::load(generated + i, n);
      const PairGradients grad = metric(output, S::load(x + i, n));
      const Floats grad_product = activate_backward(activation, output, grad.output);
      S::store(generated + i, grad_product, n);
      if (grad_x) S::add_to(grad_x + i, grad.x, n);
      S::add_to(grad_bias + i, grad_product, n);
    });
  }

  static void distance_backward(float* generated, const float* x, int count, Activation activation,
                                float grad_distance, float* grad_x, float* grad_bias) {
    outputs_backward(generated, x, count, activation, grad_x, grad_bias,
                     [&](Floats output, Floats wanted) PYZSL_LAMBDA {
                       const Floats gradient = (output - wanted) * (2 * grad_distance);
                       return PairGradients{gradient, -gradient};
                     });
  }

  static void similarity_backward(float* generated, const float* x, int count,
                                  Activation activation, Pull pull, float* grad_x,
                                  float* grad_bias) {
    outputs_backward(generated, x, count, activation, grad_x, grad_bias,
                     [&](Floats output, Floats wanted) PYZSL_LAMBDA {
                       return PairGradients{wanted * pull.cross + output * pull.own,
                                            output * pull.cross};
                     });
  }

  // Narrow class terms are widened first, which saves a loop for each activation and type.
  static __attribute__((noinline)) void hidden(const float* sample, Run klass, int count,
                                               Hidden hidden, float* out) {
    if (klass.dtype != Dtype::float32) {
      widen(klass, count, out);
      klass = {out, Dtype::float32};
    }
    S::with_activation(hidden.activation, hidden.parameter, [&](auto function) PYZSL_LAMBDA {
      S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
        S::store(out + i, function(S::template hidden_input<Dtype::float32>(sample, klass, i, n)),
                 n);
      });
    });
  }

  static void hidden_backward(const float* grad_hidden, const float* sample, Run klass, int count,
                              Hidden hidden, float* grad_sample, float* grad_class) {
    const auto run = [&](Activation activation, Dtype type) PYZSL_LAMBDA {
      S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
        Floats input;
        S::with_dtype(type, [&](auto dtype) PYZSL_LAMBDA {
          input = S::template hidden_input<dtype.value>(sample, klass, i, n);
        });
        const Floats gradient = activate_backward_at<S>(activation, input, hidden.parameter,
                                                        S::load(grad_hidden + i, n));
        if (grad_sample) S::add_to(grad_sample + i, gradient, n);
        if (grad_class) S::add_to(grad_class + i, gradient, n);
      });
    };
    // The commonest case gets a loop without branches.
    if (hidden.activation == Activation::leaky_relu && klass.dtype == Dtype::float32) {
      return run(Activation::leaky_relu, Dtype::float32);
    }
    run(hidden.activation, klass.dtype);
  }

  static void widen(Run values, int count, float* out) {
    S::with_dtype(values.dtype, [&](auto dtype) PYZSL_LAMBDA {
      S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
        S::store(out + i, S::template read<dtype.value>(values.data, i, n), n);
      });
    });
  }

  static void add(const float* values, int count, float* out) {
    S::steps(count,
             [&](int i, int n) PYZSL_LAMBDA { S::add_to(out + i, S::load(values + i, n), n); });
  }

  static void transpose(View<const float> source, View<float> out) {
    S::steps(source.rows, [&](int row, int height) PYZSL_LAMBDA {
      S::steps(source.columns, [&](int column, int width) PYZSL_LAMBDA {
        Floats square[kLanes] = {};
        for (int i = 0; i < height; ++i) square[i] = S::load(source[row + i] + column, width);
        S::transpose_square(square);
        for (int i = 0; i < width; ++i) S::store(out[column + i] + row, square[i], height);
      });
    });
  }

  static float maximum(const float* values, int count) {
    Floats peak = S::splat(-__builtin_inff());
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      peak = S::max(peak, S::first(n, S::load(values + i, n), -__builtin_inff()));
    });
    return S::fold(peak, [](Floats a, Floats b) PYZSL_LAMBDA { return S::max(a, b); });
  }

  static float sum_exp(const float* values, int count, float shift) {
    Floats total{};
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      total += S::first(n, S::exp(S::load(values + i, n) - shift), 0);
    });
    return S::sum(total);
  }

  static void raise_sides(const float* logits, const uint8_t* is_seen, int count, float* seen,
                          float* unseen) {
    S::steps(count, [&](int i, int n) PYZSL_LAMBDA {
      const auto side = S::extend(S::load(is_seen + i, n), typename S::Lanes{}) != 0;
      const Floats values = S::load(logits + i, n), none = S::splat(-__builtin_inff());
      S::store(seen + i, S::max(S::load(seen + i, n), side ? values : none), n);
      S::store(unseen + i, S::max(S::load(unseen + i, n), side ? none : values), n);
    });
  }

  static int find_contender(const float* logits, const uint8_t* seen, int count, float seen_floor,
                            float unseen_floor) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      const auto is_seen = S::extend(S::load(seen + i), typename S::Lanes{}) != 0;
      const Floats floor = is_seen ? S::splat(seen_floor) : S::splat(unseen_floor);
      if (!Isa::all_less(S::load(logits + i), floor)) break;
    }
    while (i < count && logits[i] < (seen[i] ? seen_floor : unseen_floor)) ++i;
    return i;
  }
};

}  // namespace pyzsl::cpu
