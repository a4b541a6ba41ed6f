#include "cpu/rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace pyzsl::cpu {
namespace {

double inner(const double* a, const double* b, int64_t count) {
  double total = 0;
#pragma omp simd reduction(+ : total) simdlen(8)
  for (int64_t i = 0; i < count; ++i) total += a[i] * b[i];
  return total;
}

struct Extremes {
  double low, high;
};

// The least and the largest of zero and the values.
Extremes extremes(const double* values, int64_t count) {
  double low = 0, high = 0;
#pragma omp simd reduction(min : low) reduction(max : high) simdlen(8)
  for (int64_t i = 0; i < count; ++i) {
    low = values[i] < low ? values[i] : low;
    high = values[i] > high ? values[i] : high;
  }
  return {low, high};
}

struct Rounded {
  double total, residual;  // the sum of the bytes, and the length of what they miss
};

// Gives each value the byte q for which low + step * q is nearest.
Rounded round_to_bytes(const double* values, int64_t count, double low, double step, Word* words) {
  constexpr double kRound = 0x1.8p52;  // leaves no bits for a fraction
  const double factor = step > 0 ? 1 / step : 0;
  auto* bytes = reinterpret_cast<uint8_t*>(words);
  std::fill(bytes + count, bytes + round_up(count, sizeof(Word)), 0);
  double total = 0, missed = 0;
#pragma omp simd reduction(+ : total, missed)
  for (int64_t i = 0; i < count; ++i) {
    const double level = ((values[i] - low) * factor + kRound) - kRound;
    const double error = values[i] - (low + step * level);
    bytes[i] = static_cast<uint8_t>(static_cast<int>(level));
    total += level;
    missed += error * error;
  }
  return {total, std::sqrt(missed)};
}

}  // namespace

void widen_for(Metric metric, std::span<const float> row, double* out) {
  const int64_t width = row.size();
  std::copy(row.begin(), row.end(), out);
  if (metric != Metric::cosine) return;
  const double factor = 1 / std::max<double>(std::sqrt(inner(out, out, width)), kLeastLength);
  for (int64_t i = 0; i < width; ++i) out[i] *= factor;
}

Rounding::Rounding(const PrototypeKernels& kernels, Metric metric, std::span<const float> centre)
    : kernels_(kernels),
      metric_(metric),
      centre_(centre.begin(), centre.end()),
      centre_square_(inner(centre_.data(), centre_.data(), centre_.size())),
      tolerance_(0x1p-48 * (centre_.size() + 16)) {}

void Rounding::pack(View<const float> prototypes, View<Word> panels, Team& team) const {
  team.run(panels.rows, [&](int64_t index, int) {
    std::vector<double> offset(centre_.size());
    std::vector<Word> words(depth());
    for (int column = 0; column < kernels_.columns; ++column) {
      const float* prototype = prototypes[index * kernels_.columns + column];
      pack_column(prototype, offset.data(), words.data(), panels[index], column);
    }
  });
}

void Rounding::pack_column(const float* prototype, double* v, Word* words, Word* panel,
                           int column) const {
  const int64_t width = centre_.size(), columns = kernels_.columns;
  widen_for(metric_, {prototype, centre_.size()}, v);
  for (int64_t i = 0; i < width; ++i) v[i] -= centre_[i];
  const double square = inner(v, v, width);
  if (!std::isfinite(square)) std::fill_n(v, width, 0);

  const auto [low, high] = extremes(v, width);
  const double step = std::max(-low, high) / 127;
  const auto [total, residual] = round_to_bytes(v, width, 0, step, words);
  const double own =
      metric_ == Metric::sqeuclidean ? -square * (1 - tolerance_) : inner(centre_.data(), v, width);
  const double length = std::isfinite(square) ? std::sqrt(square) + residual : NAN;
  const double head[1 + kBoundTerms] = {step, step * total, residual, length, own};
  for (int i = 0; i <= kBoundTerms; ++i) {
    std::memcpy(panel + 2 * (i * columns + column), head + i, sizeof(double));
  }
  for (int64_t k = 0; k < depth(); ++k) panel[(kPanelHeadWords + k) * columns + column] = words[k];
}

RoundedSample Rounding::sample(const double* x, double scale, double* u, Word* words) const {
  const int64_t width = centre_.size();
  const bool squared = metric_ == Metric::sqeuclidean;
  const double along = squared ? 0 : inner(x, centre_.data(), width);
  const double share = squared ? 1 : centre_square_ > 0 ? along / centre_square_ : 0;
  for (int64_t i = 0; i < width; ++i) u[i] = x[i] - share * centre_[i];

  const auto [low, high] = extremes(u, width);
  const double step = (high - low) / kernels_.levels;
  const double residual = round_to_bytes(u, width, low, step, words).residual;
  // The terms with `size` cover what double precision loses, here and in the measured logit.
  const double square = inner(u, u, width), size = std::sqrt(squared ? square : inner(x, x, width));
  const double constant =
      squared ? -square * (1 - tolerance_) : along + tolerance_ * size * std::sqrt(centre_square_);
  const double weight = squared ? 2 * scale : scale;
  return {.words = words,
          .step = weight * step,
          .terms = {weight * low, weight * std::sqrt(square),
                    weight * (residual + tolerance_ * size), scale * share},
          .constant = scale * constant};
}

}  // namespace pyzsl::cpu
