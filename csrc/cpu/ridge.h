// Ridge regression on few points with many features, as `ridge` in pyzsl/nn/_ridge.py.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace pyzsl::cpu {

// It keeps several sums, so that no addition waits for the one before.
template <class T>
T dot(const T* one, const T* other, int64_t count) {
  constexpr int kSums = 64 / sizeof(T);
  T sums[kSums] = {}, total = 0;
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums) {
#pragma omp simd
    for (int j = 0; j < kSums; ++j) sums[j] += one[i + j] * other[i + j];
  }
  for (; i < count; ++i) total += one[i] * other[i];
  for (const T sum : sums) total += sum;
  return total;
}

// Adds the fitted slopes to `weights`, which has a place for each of a point's features. Returns by
// how much each point's residual would grow if the fit had not seen it.
std::vector<double> ridge(std::span<const float* const> points, std::span<const double> targets,
                          std::span<float> weights);

}  // namespace pyzsl::cpu
