// Views of the caller's memory. Rows may lie at any stride, zero included; columns are adjacent.
#pragma once

#include <stdint.h>

#include "common/inline.h"

namespace pyzsl {

template <class T>
struct View {
  T* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  PYZSL_INLINE T* operator[](int64_t row) const { return data + row * stride; }
};

enum class Dtype { float32, bfloat16, float16 };

// Adjacent numbers whose type is known only at run time.
struct Run {
  const void* data;
  Dtype dtype;
};

// An input that can be too large to convert, and is widened as it is read.
struct Matrix {
  const void* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;
  Dtype dtype = Dtype::float32;

  PYZSL_INLINE Run at(int64_t row, int64_t column) const {
    const int64_t size = dtype == Dtype::float32 ? 4 : 2;
    return {static_cast<const char*>(data) + (row * stride + column) * size, dtype};
  }

  PYZSL_INLINE Matrix block(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {at(row, column).data, height, width, stride, dtype};
  }
};

PYZSL_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
PYZSL_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace pyzsl
