#include "cpu/panels.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace pyzsl::cpu {

Panels::Panels(const SearchKernels& kernels, int64_t outputs, int64_t hidden)
    : kernels_(kernels),
      outputs_(outputs),
      depth_(round_up(ceil_div(hidden, kernels.per_word), kernels.spacing)) {}

void Panels::pack(View<const float> weight, const float* bias, Word* out, Team& team) const {
  const SearchKernels& k = kernels_;
  const int bits = 32 / k.per_word;
  team.run(count(), [&](int64_t index, int) {
    Word* panel = out + index * panel_size();
    std::fill_n(panel, panel_size(), 0);
    for (int column = 0; column < at(out, index).columns; ++column) {
      const int64_t output = index * k.columns + column;
      const float* row = weight[output];
      float step = 1e-30f, total = 0;
      for (int64_t i = 0; i < weight.columns; ++i) step = std::max(step, std::abs(row[i]) / 127);
      for (int64_t i = 0; i < weight.columns; ++i) {
        Word number = std::bit_cast<Word>(row[i]) >> (32 - bits);
        if (k.per_word == 4) {
          const float level = std::rint(row[i] / step);
          total += level;  // which carries a NaN to the output
          number = std::isnan(level) ? 0 : static_cast<uint8_t>(static_cast<int>(level));
        }
        const int64_t word = i / (k.spacing * k.per_word) * k.spacing + i % k.spacing;
        panel[(3 + word) * k.columns + column] |= number << i / k.spacing % k.per_word * bits;
      }
      const float head[] = {bias[output], step, total};
      for (int i = 0; i < 3; ++i) panel[i * k.columns + column] = std::bit_cast<Word>(head[i]);
    }
  });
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
