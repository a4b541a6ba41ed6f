#include "cpu/panels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace pyzsl::cpu {
namespace {

float step_of(const SearchKernels& kernels, std::span<const float> row) {
  float largest = 0;
  double squares = 0;
  for (const float number : row) {
    largest = std::max(largest, std::abs(number));
    squares += double{number} * number;
  }
  if (kernels.per_word == 4) return std::max(1e-30f, largest / 127);
  return std::max<float>({1e-30f, largest / 32767, float(std::sqrt(squares) / kWeightLength)});
}

}  // namespace

void round_weight(const SearchKernels& kernels, View<const float> weight, View<float> out) {
  for (int64_t output = 0; output < weight.rows; ++output) {
    const std::span row(weight[output], weight.columns);
    const float step = step_of(kernels, row);
    std::ranges::transform(row, out[output], [&](float w) { return std::rint(w / step) * step; });
  }
}

Panels::Panels(const SearchKernels& kernels, int64_t outputs, int64_t hidden)
    : kernels_(kernels),
      outputs_(outputs),
      depth_(round_up(ceil_div(hidden, kernels.per_word), kernels.depth_step)) {}

void Panels::pack(View<const float> weight, const float* bias, Word* out, Team& team) const {
  const SearchKernels& k = kernels_;
  const int bits = 32 / k.per_word;
  team.run(count(), [&](int64_t index, int) {
    Word* panel = out + index * panel_size();
    std::fill_n(panel, panel_size(), 0);
    for (int column = 0; column < at(out, index).columns; ++column) {
      const int64_t output = index * k.columns + column;
      const float* row = weight[output];
      const float step = k.integers ? step_of(k, std::span(row, weight.columns)) : 1;
      float total = 0;
      for (int64_t i = 0; i < weight.columns; ++i) {
        Word number = std::bit_cast<Word>(row[i]) >> (32 - bits);
        if (k.integers) {
          const float level = std::rint(row[i] / step);
          total += level;  // which carries a NaN to the output
          number = std::isnan(level) ? 0 : static_cast<int>(level) & ((1 << bits) - 1);
        }
        const int64_t word = i / (k.spacing * k.per_word) * k.spacing + i % k.spacing;
        panel[(3 + word) * k.columns + column] |= number << i / k.spacing % k.per_word * bits;
      }
      const float head[] = {bias[output], step, total};
      for (int i = 0; i < 3; ++i) panel[i * k.columns + column] = std::bit_cast<Word>(head[i]);
    }
  });
}

void Panels::reorder(const Word* packed, std::span<const int64_t> order, Word* out) const {
  const int64_t columns = kernels_.columns, size = panel_size();
  std::vector<int64_t> sources(count() * columns);
  for (int64_t i = 0; i < std::ssize(sources); ++i) {
    const int64_t output = i < outputs_ ? order[i] : i;
    sources[i] = output / columns * size + output % columns;
  }
  // One word of every output at a time, since those fit the L1 cache.
  for (int64_t word = 0; word < size; word += columns) {
    for (int64_t panel = 0; panel < count(); ++panel) {
      const int64_t* source = &sources[panel * columns];
      Word* place = out + panel * size + word;
      const int64_t later = panel * size + std::min(word + 2 * columns, size - columns);
      for (int64_t i = 0; i < columns; i += 16) {
        __builtin_prefetch(packed + later + i);
        __builtin_prefetch(out + later + i, 1);
      }
      _Pragma("GCC unroll 8") for (int64_t i = 0; i < columns; ++i) {
        place[i] = packed[word + source[i]];
      }
    }
  }
}

Panel Panels::at(const Word* packed, int64_t index) const {
  const int columns = kernels_.columns;
  const Word* panel = packed + index * panel_size();
  const auto* head = reinterpret_cast<const float*>(panel);
  return {.bias = head,
          .steps = head + columns,
          .totals = head + 2 * columns,
          .weights = panel + 3 * columns,
          .first = index * columns,
          .columns = static_cast<int>(std::min<int64_t>(columns, outputs_ - index * columns)),
          .depth = static_cast<int>(depth_)};
}

}  // namespace pyzsl::cpu
