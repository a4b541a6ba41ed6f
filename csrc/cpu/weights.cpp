#include "cpu/weights.h"

#include <array>
#include <stdexcept>

#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

// A packed copy is a cache line that names its layout, then the blocks in the order of their use.
using Header = std::array<Word, 16>;
constexpr int64_t kHeaderWords = Header().size();

Header header(const Kernels& k) {
  return {Word(k.columns), Word(k.per_word), Word(k.block_columns), Word(kBlockDepth)};
}

int64_t size_for(const Kernels& k, const Matrix& weight) {
  return kHeaderWords + round_up(weight.rows, k.columns) * ceil_div(weight.columns, k.per_word);
}

int64_t offset_of(const Kernels& k, const Matrix& weight, Range outputs, Range depth) {
  return kHeaderWords + outputs.first * ceil_div(weight.columns, k.per_word) +
         depth.first / k.per_word * round_up(outputs.count, k.columns);
}

bool fits(const Kernels& k, const Matrix& weight, std::span<const Word> packed) {
  return std::ssize(packed) == size_for(k, weight) &&
         std::ranges::equal(packed.first(kHeaderWords), header(k));
}

}  // namespace

Weights::Weights(const Kernels& kernels, const Matrix& weight, std::span<const Word> packed)
    : kernels_(kernels),
      weight_(weight),
      packed_(fits(kernels, weight, packed) ? packed.data() : nullptr) {}

const Word* Weights::block(Range outputs, Range depth, Word* scratch, int64_t panel) const {
  if (packed_) return packed_ + offset_of(kernels_, weight_, outputs, depth);
  kernels_.pack_transposed(weight_.block(outputs.first, outputs.count, depth.first, depth.count),
                           scratch, panel);
  return scratch;
}

int64_t packed_size(const Matrix& weight) { return size_for(kernels_for(weight.dtype), weight); }

void pack_weight(const Matrix& weight, std::span<Word> out, Team& team) {
  const Kernels& k = kernels_for(weight.dtype);
  if (std::ssize(out) != size_for(k, weight)) {
    throw std::invalid_argument("out does not have the size of the packed weight");
  }
  std::ranges::copy(header(k), out.begin());
  const Weights source(k, weight, {});
  const int64_t step = kBlockDepth * k.per_word, deep = ceil_div(weight.columns, step);
  team.run(ceil_div(weight.rows, k.block_columns) * deep, [&](int64_t task, int) {
    const Range outputs = piece(task / deep, k.block_columns, weight.rows);
    const Range depth = piece(task % deep, step, weight.columns);
    source.block(outputs, depth, out.data() + offset_of(k, weight, outputs, depth),
                 ceil_div(depth.count, k.per_word) * k.columns);
  });
}

}  // namespace pyzsl::cpu
