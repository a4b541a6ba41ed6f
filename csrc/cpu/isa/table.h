#pragma once

#include "cpu/isa/product_kernels.h"
#include "cpu/isa/prototype_kernels.h"
#include "cpu/isa/row_kernels.h"
#include "cpu/isa/search_kernels.h"

namespace pyzsl::cpu {

// A constant expression: nothing from an instruction set runs before it has been found present.
template <class Isa, class SearchIsa = Isa>
constexpr Kernels kernels_of() {
  using Product = ProductKernels<Isa>;
  using Row = RowKernels<Isa>;
  static_assert(Isa::kBlockColumns % Product::kColumns == 0);
  return {.rows = Isa::kRows,
          .columns = Product::kColumns,
          .per_word = Isa::kPerWord,
          .block_columns = Isa::kBlockColumns,
          .multiply = Product::template multiply<>,
          .encode = Product::encode,
          .encode_hidden = Product::encode_hidden,
          .pack = Product::pack,
          .pack_transposed = Product::pack_transposed,
          .distance = Row::distance,
          .distance_backward = Row::distance_backward,
          .similarity = Row::similarity,
          .similarity_backward = Row::similarity_backward,
          .hidden = Row::hidden,
          .hidden_backward = Row::hidden_backward,
          .widen = Row::widen,
          .add = Row::add,
          .transpose = Row::transpose,
          .maximum = Row::maximum,
          .sum_exp = Row::sum_exp,
          .find_contender = Row::find_contender,
          .raise_sides = Row::raise_sides,
          .search = search_kernels_of<SearchIsa>()};
}

}  // namespace pyzsl::cpu
