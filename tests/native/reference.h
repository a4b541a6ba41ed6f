// Seeded problems, and their answers from plain loops in double precision.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <vector>

#include "activations.h"
#include "cpu/ops.h"
#include "table.h"

namespace pyzsl::test {

using Random = std::mt19937;

// Unlike the standard distributions, this gives the same numbers with every library.
inline int64_t between(Random& random, int64_t low, int64_t high) {
  return low + random() % (high - low + 1);
}

struct Spec {
  int64_t samples, classes, hidden, outputs;
  int64_t candidates;  // for each sample, or -1 to try every class
  Activation activation;
  Dtype weight, class_hidden;
  Activation hidden_activation = Activation::leaky_relu;
  Metric metric = Metric::sqeuclidean;
};

// Inputs lie on coarse grids, where every type holds the hidden layer and float32 holds the
// product exactly. One tight bound then serves all types, and no ReLU's side is left to rounding.
// A curved hidden activation leaves the grid, and so goes with neither bfloat16 nor a final ReLU.
struct Example {
  static constexpr float kSlope = kParameter;

  Example(const Spec& spec, Random& random)
      : spec(spec),
        slots(spec.candidates < 0 ? spec.classes : spec.candidates),
        gap(spec.hidden && spec.outputs && slots ? 3 * between(random, 0, 1) : 0),
        x(spec.samples, spec.outputs, gap),
        sample_hidden(spec.samples, spec.hidden, gap),
        class_hidden(spec.classes, spec.hidden, gap, spec.class_hidden),
        weight(spec.outputs, spec.hidden, gap, spec.weight),
        bias(1, spec.outputs, 0),
        grad_distance(spec.samples, slots, gap),
        grad_loss(1, spec.samples, 0),
        classes(spec.samples, slots, gap, INT64_MAX),
        target(1, spec.samples),
        seen(1, spec.classes) {
    const auto fill = [&](Input& input, float step) {
      for (int64_t row = 0; row < input.values.rows; ++row) {
        for (int64_t column = 0; column < input.values.columns; ++column) {
          input.set(row, column, between(random, -16, 16) * step);
        }
      }
    };
    for (Input* input : {&x, &sample_hidden, &class_hidden, &bias, &grad_distance, &grad_loss}) {
      fill(*input, 1.0f / 16);
    }
    fill(weight, spec.hidden > 100 ? 1.0f / 128 : 1.0f / 32);
    for (int64_t c = 0; c < spec.classes; ++c) seen[0][c] = between(random, 0, 1);
    for (int64_t b = 0; b < spec.samples && slots; ++b) choose_classes(b, random);
  }

  cpu::Problem problem() const {
    cpu::Slots all{spec.samples, slots};
    if (spec.candidates >= 0) all.candidates = classes.input();
    return {x.values.input(),
            sample_hidden.values.input(),
            class_hidden.matrix(),
            weight.matrix(),
            bias.values[0],
            all,
            spec.activation,
            kSlope,
            {},
            spec.hidden_activation,
            spec.metric};
  }

  double hidden_input(int64_t b, int64_t c, int64_t h) const {
    return double{sample_hidden.values[b][h]} + class_hidden.values[c][h];
  }

  void generate(int64_t b, int64_t c, std::vector<double>& hidden, std::vector<double>& out) const {
    hidden.resize(spec.hidden);
    out.resize(spec.outputs);
    for (int64_t h = 0; h < spec.hidden; ++h) {
      hidden[h] = activated(spec.hidden_activation, hidden_input(b, c, h));
    }
    for (int64_t d = 0; d < spec.outputs; ++d) {
      out[d] = std::inner_product(hidden.begin(), hidden.end(), weight.values[d],
                                  double{bias.values[0][d]});
      out[d] = activated(spec.activation, out[d]);
    }
  }

  const Spec spec;
  const int64_t slots, gap;
  Input x, sample_hidden, class_hidden, weight, bias, grad_distance, grad_loss;
  Table<int64_t> classes, target;
  Table<uint8_t> seen;

 private:
  // Distinct classes in any order, about a third of them dropped, and never the target.
  void choose_classes(int64_t b, Random& random) {
    std::vector<int64_t> order(std::max(spec.classes, slots), -1);
    std::iota(order.begin(), order.begin() + spec.classes, 0);
    const bool listed = spec.candidates >= 0;
    for (int64_t i = 0; listed && i < spec.classes; ++i) {
      std::swap(order[i], order[between(random, i, spec.classes - 1)]);
    }
    target[0][b] = order[between(random, 0, std::min(spec.classes, slots) - 1)];
    for (int64_t m = 0; m < slots; ++m) {
      const bool dropped = listed && order[m] != target[0][b] && between(random, 0, 2) == 0;
      classes[b][m] = dropped ? -1 : order[m];
    }
  }
};

// An answer, and how far from it float32 arithmetic may land.
struct Expected {
  double value = 0, slack = 0;

  void add(const Expected& term, double factor) {
    value += term.value * factor;
    slack += term.slack * std::abs(factor);
  }
};

// Rounding error in a sum of float32 terms, relative to the sum of their sizes.
constexpr double kTolerance = 2e-6;

// A similarity's distance, and what its dot product was divided by.
struct Similarity {
  Expected distance;
  double length;
};

inline Similarity similarity(const Example& e, int64_t b, const std::vector<double>& generated) {
  double dot = 0, squares = 0, size = 0;
  for (int64_t d = 0; d < e.spec.outputs; ++d) {
    dot += generated[d] * e.x.values[b][d];
    squares += generated[d] * generated[d];
    size += (std::abs(generated[d]) + 0.5) * std::abs(e.x.values[b][d]);
  }
  const double length = e.spec.metric == Metric::dot ? 1 : std::max(std::sqrt(squares), 1e-12);
  return {{-dot / length, kTolerance * size / length}, length};
}

inline Table<Expected> distances(const Example& e) {
  Table<Expected> out(e.spec.samples, e.slots);
  std::vector<double> hidden, generated;
  for (int64_t b = 0; b < out.rows; ++b) {
    for (int64_t m = 0; m < e.slots; ++m) {
      if (e.classes[b][m] < 0) {
        out[b][m].value = INFINITY;
        continue;
      }
      e.generate(b, e.classes[b][m], hidden, generated);
      if (e.spec.metric != Metric::sqeuclidean) {
        out[b][m] = similarity(e, b, generated).distance;
        continue;
      }
      for (int64_t d = 0; d < e.spec.outputs; ++d) {
        const double error = std::abs(generated[d] - e.x.values[b][d]);
        out[b][m].add({error, kTolerance * (error + 0.5)}, error);
      }
    }
  }
  return out;
}

template <class T>
double log_sum_exp(const T* logits, int64_t count) {
  double peak = -INFINITY, sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(logits[i])) return NAN;
    peak = std::max<double>(peak, logits[i]);
  }
  if (std::isinf(peak)) return peak;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(logits[i] - peak);
  return peak + std::log(sum);
}

struct Loss {
  float scale;
  Table<Expected> values, grad_distance;
};

inline Loss cross_entropy(const Example& e, const Table<Expected>& distance) {
  // Logits of a few units at most, so that every class keeps a gradient worth checking.
  const float scale = 1.5f / (e.spec.outputs + 1);
  Loss loss{scale, {1, distance.rows}, {distance.rows, e.slots}};
  std::vector<double> logits(e.slots);
  for (int64_t b = 0; b < distance.rows; ++b) {
    double slack = kTolerance;
    for (int64_t m = 0; m < e.slots; ++m) {
      logits[m] = -scale * distance[b][m].value;
      slack = std::max(slack, 2 * scale * distance[b][m].slack);
    }
    const double normalizer = log_sum_exp(logits.data(), e.slots);
    for (int64_t m = 0; m < e.slots; ++m) {
      const bool is_target = e.classes[b][m] == e.target[0][b];
      if (is_target) loss.values[0][b] = {normalizer - logits[m], slack};
      const double probability = std::exp(logits[m] - normalizer);
      loss.grad_distance[b][m].add({is_target - probability, slack * probability},
                                   scale * e.grad_loss.values[0][b]);
    }
  }
  return loss;
}

// Of x, sample_hidden, class_hidden, weight and bias. `rounding` is the relative error of an
// operand as it enters a product.
inline std::array<Table<Expected>, 5> gradients(const Example& e, const Table<Expected>& grad,
                                                double rounding) {
  const Spec& s = e.spec;
  std::array<Table<Expected>, 5> out{{{s.samples, s.outputs},
                                      {s.samples, s.hidden},
                                      {s.classes, s.hidden},
                                      {s.outputs, s.hidden},
                                      {1, s.outputs}}};
  auto& [x, sample_hidden, class_hidden, weight, bias] = out;
  std::vector<double> hidden, generated;
  std::vector<Expected> grad_hidden;
  // The rounding errors of a long sum of equal terms do not cancel.
  const double tolerance = kTolerance * (1 + e.slots / 8192);
  for (int64_t b = 0; b < s.samples; ++b) {
    for (int64_t m = 0; m < e.slots; ++m) {
      const int64_t c = e.classes[b][m];
      if (c < 0) continue;
      e.generate(b, c, hidden, generated);
      grad_hidden.assign(s.hidden, {});
      const auto [distance, length] = similarity(e, b, generated);
      for (int64_t d = 0; d < s.outputs; ++d) {
        const double y = generated[d], wanted = e.x.values[b][d];
        const auto carried = [&](double factor, double size) {
          Expected term{0, tolerance * std::abs(grad[b][m].value) * (std::abs(factor) + size)};
          term.add(grad[b][m], factor);
          return term;
        };
        Expected term = carried(2 * (y - wanted), 1);
        if (s.metric == Metric::sqeuclidean) {
          x[b][d].add(term, -1);
        } else {
          const double own = s.metric == Metric::cosine ? distance.value / length : 0;
          term = carried(-(wanted + own * y) / length, (1 + std::abs(own)) / length);
          x[b][d].add(carried(-y / length, 1 / length), 1);
        }
        if (s.activation == Activation::sigmoid) term.value *= y * (1 - y);
        if (s.activation == Activation::tanh) term.value *= 1 - y * y;
        if (s.activation == Activation::relu && y == 0) continue;
        bias[0][d].add(term, 1);
        term.slack += rounding * std::abs(term.value);
        for (int64_t h = 0; h < s.hidden; ++h) {
          weight[d][h].add(term, hidden[h]);
          grad_hidden[h].add(term, e.weight.values[d][h]);
        }
      }
      for (int64_t h = 0; h < s.hidden; ++h) {
        const double slope = slope_of(s.hidden_activation, e.hidden_input(b, c, h));
        Expected term;
        term.add(grad_hidden[h], slope);
        if (is_curved(s.hidden_activation))
          term.slack += kTolerance * std::abs(grad_hidden[h].value);
        sample_hidden[b][h].add(term, 1);
        class_hidden[c][h].add(term, 1);
      }
    }
  }
  return out;
}

struct Lists {
  Table<Expected> logits, classes, normalizer;
};

inline Lists ranking(const Table<float>& logits, const cpu::Slots& slots, const uint8_t* seen,
                     int64_t k) {
  const int64_t samples = logits.rows;
  Lists out{{2 * samples, k, 0, {-INFINITY}}, {2 * samples, k, 0, {-1}}, {1, samples}};
  for (int64_t b = 0; b < samples; ++b) {
    const double normalizer = log_sum_exp(logits[b], logits.columns);
    out.normalizer[0][b] = {normalizer, kTolerance};
    for (const bool side : {true, false}) {
      const int64_t row = side ? b : samples + b;
      if (std::isnan(normalizer)) {
        std::fill_n(out.logits[row], k, Expected{NAN});
        continue;
      }
      std::vector<std::pair<float, int64_t>> order;
      for (int64_t m = 0; m < logits.columns; ++m) {
        const int64_t c = slots.class_at(b, m);
        if (logits[b][m] > -INFINITY && seen[c] == side) order.push_back({-logits[b][m], c});
      }
      const int64_t count = std::min<int64_t>(k, order.size());
      std::partial_sort(order.begin(), order.begin() + count, order.end());
      for (int64_t i = 0; i < count; ++i) {
        out.logits[row][i].value = -order[i].first;
        out.classes[row][i].value = order[i].second;
      }
    }
  }
  return out;
}

}  // namespace pyzsl::test
