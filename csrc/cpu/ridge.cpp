#include "cpu/ridge.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

namespace pyzsl::cpu {
namespace {

// As a share of the points' mean squared distance from their mean.
constexpr double kPenalty = 0.2;

// [points, features]
std::vector<float> centred(std::span<const float* const> points, int64_t features) {
  std::vector<float> rows(points.size() * features), mean(features);
  for (const float* point : points) {
    for (int64_t r = 0; r < features; ++r) mean[r] += point[r] - points[0][r];
  }
  for (float& sum : mean) sum /= points.size();
  for (size_t i = 0; i < points.size(); ++i) {
    for (int64_t r = 0; r < features; ++r) {
      rows[i * features + r] = points[i][r] - points[0][r] - mean[r];
    }
  }
  return rows;
}

// Takes the lower triangle of a positive definite [n, n] matrix, whose inverse is U Uᵀ. Returns U,
// which is upper triangular: the transposed inverse of the Cholesky factor.
std::vector<double> inverse_root(std::vector<double> lower, int64_t n) {
  std::vector<double> root(n * n);
  for (int64_t i = 0; i < n; ++i) {
    double* row = &lower[i * n];
    for (int64_t j = 0; j < i; ++j) {
      row[j] = (row[j] - dot(row, &lower[j * n], j)) * root[j * n + j];
    }
    const double scale = root[i * n + i] = 1 / std::sqrt(row[i] - dot(row, row, i));
    for (int64_t j = 0; j < i; ++j)
      root[j * n + i] = -scale * dot(row + j, &root[j * n + j], i - j);
  }
  return root;
}

}  // namespace

std::vector<double> ridge(std::span<const float* const> points, std::span<const double> targets,
                          std::span<float> weights) {
  const int64_t n = std::ssize(points), features = std::ssize(weights);
  if (n < 2) return std::vector<double>(n);
  const std::vector<float> rows = centred(points, features);
  const auto row = [&](int64_t i) { return rows.data() + i * features; };
  std::vector<double> gram(n * n);
  double trace = 0;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j <= i; ++j) gram[i * n + j] = dot(row(i), row(j), features);
    trace += gram[i * n + i];
  }
  const double penalty = trace > 0 ? kPenalty * trace / n : 1;
  for (int64_t i = 0; i < n; ++i) gram[i * n + i] += penalty;
  const std::vector<double> root = inverse_root(std::move(gram), n);

  const double mean = std::accumulate(targets.begin(), targets.end(), 0.0) / n;
  std::vector<double> half(n), growths(n);
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = i; j < n; ++j) half[j] += root[i * n + j] * (targets[i] - mean);
  }
  for (int64_t i = 0; i < n; ++i) {
    const double* own = &root[i * n + i];
    const double dual = dot(own, &half[i], n - i), residual = penalty * dual;
    growths[i] = residual / (penalty * dot(own, own, n - i) - 1.0 / n) - residual;
    for (int64_t r = 0; r < features; ++r) weights[r] += float(dual) * row(i)[r];
  }
  return growths;
}

}  // namespace pyzsl::cpu
