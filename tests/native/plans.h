// Seeded plans for the search, and their logits from plain loops in double precision.
#pragma once

#include "cpu/network.h"
#include "reference.h"

namespace pyzsl::test {

using Operation = cpu::Step::Operation;
using Source = cpu::Step::Source;

inline cpu::Step activating(int64_t width, Activation activation, float parameter = 0) {
  return {.operation = Operation::activate,
          .width = width,
          .activation = activation,
          .parameter = parameter};
}

inline std::vector<cpu::Step> leaky_sum(int64_t width, float slope) {
  std::vector<cpu::Step> steps;
  steps.push_back({Operation::load, width, Source::sample});
  steps.push_back({Operation::add, width, Source::klass});
  steps.push_back(activating(width, Activation::leaky_relu, slope));
  return steps;
}

// head(tanh(linear(gain * normalize(sample * class + class)))), or the same without a head.
struct PlanExample {
  static constexpr int64_t kSamples = 2, kMiddle = 19;
  static constexpr float kEps = 0.01f;

  PlanExample(int64_t classes, int64_t width, int64_t outputs, Metric metric, Random& random)
      : width(width),
        metric(metric),
        x(kSamples, outputs ? outputs : kMiddle),
        sample_terms(kSamples, width),
        class_terms(classes, 2 * width),
        gain(1, width),
        weight(kMiddle, width),
        bias(1, kMiddle),
        head(outputs, kMiddle),
        head_bias(1, outputs),
        prior(1, classes),
        seen(1, classes),
        logits(kSamples, classes) {
    for (const Table<float>* table :
         {&x, &sample_terms, &class_terms, &gain, &weight, &bias, &head, &head_bias, &prior}) {
      const float step =
          table == &weight || table == &head || table == &prior ? 1.0f / 64 : 1.0f / 16;
      for (int64_t row = 0; row < table->rows; ++row) {
        std::generate_n((*table)[row], table->columns,
                        [&] { return between(random, -16, 16) * step; });
      }
    }
    std::generate_n(seen[0], classes, [&] { return between(random, 0, 1); });
    for (int64_t b = 0; b < kSamples; ++b) {
      const double length = std::sqrt(std::inner_product(x[b], x[b] + x.columns, x[b], 0.0));
      for (int64_t d = 0; d < x.columns; ++d) x[b][d] /= length;
      for (int64_t c = 0; c < classes; ++c)
        logits[b][c] = prior[0][c] - distance(b, generated(b, c));
    }
  }

  cpu::Network network(const cpu::SearchKernels& kernels, cpu::Team& team) const {
    std::vector<cpu::Step> steps;
    steps.push_back({Operation::load, width, Source::sample});
    steps.push_back({Operation::multiply, width, Source::klass, width});
    steps.push_back({Operation::add, width, Source::klass});
    steps.push_back({.operation = Operation::normalize, .width = width, .parameter = kEps});
    steps.push_back({Operation::multiply, width, Source::constant, 0, {gain[0], gain[0] + width}});
    steps.push_back({Operation::linear, kMiddle});
    steps.back().layer.emplace(kernels, weight.input(), bias[0], team);
    steps.push_back(activating(kMiddle, Activation::tanh));
    std::optional<cpu::Layer> last;
    if (head.rows) last.emplace(kernels, head.input(), head_bias[0], team);
    return {kernels, std::move(steps), std::move(last), Activation::identity};
  }

  const int64_t width;
  const Metric metric;
  const Table<float> x, sample_terms, class_terms, gain, weight, bias, head, head_bias, prior;
  const Table<uint8_t> seen;
  const Table<double> logits;

 private:
  using Row = std::vector<double>;

  static Row linear(const Row& in, const Table<float>& weight, const Table<float>& bias) {
    Row out(weight.rows);
    for (int64_t i = 0; i < weight.rows; ++i) {
      out[i] = std::inner_product(in.begin(), in.end(), weight[i], double{bias[0][i]});
    }
    return out;
  }

  Row generated(int64_t b, int64_t c) const {
    Row row(width);
    for (int64_t h = 0; h < width; ++h) {
      row[h] = double{sample_terms[b][h]} * class_terms[c][width + h] + class_terms[c][h];
    }
    const double mean = std::accumulate(row.begin(), row.end(), 0.0) / width;
    const double square = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / width;
    for (int64_t h = 0; h < width; ++h) {
      row[h] = gain[0][h] * (row[h] - mean) / std::sqrt(square - mean * mean + kEps);
    }
    row = linear(row, weight, bias);
    for (double& value : row) value = std::tanh(value);
    return head.rows ? linear(row, head, head_bias) : row;
  }

  // x has length 1.
  double distance(int64_t b, const Row& row) const {
    const double product = std::inner_product(row.begin(), row.end(), x[b], 0.0);
    const double square = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    if (metric == Metric::sqeuclidean) return square - 2 * product + 1;
    return metric == Metric::dot ? -product : -product / std::sqrt(square);
  }
};

}  // namespace pyzsl::test
