// The test program's matrices. Each ends where its heap block ends, so ASan sees any overrun.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <memory>

#include "common/matrix.h"

namespace pyzsl::test {

template <class T>
class Table {
 public:
  // `gap` unused items lie between the rows.
  Table(int64_t rows, int64_t columns, int64_t gap = 0, T fill = {})
      : rows(rows), columns(columns), stride(columns + gap) {
    const int64_t size = rows ? rows * stride - gap : 0;
    data_.reset(new T[size]);
    for (int64_t i = 0; i < size; ++i) data_[i] = fill;
  }

  T* operator[](int64_t row) const { return data_.get() + row * stride; }
  View<T> view() const { return {data_.get(), rows, columns, stride}; }
  View<const T> input() const { return {data_.get(), rows, columns, stride}; }

  const int64_t rows, columns, stride;

 private:
  std::unique_ptr<T[]> data_;
};

inline double decode(Dtype dtype, uint16_t bits) {
  if (dtype == Dtype::bfloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double sign = bits >> 15 ? -1 : 1;
  if (exponent == 31) return fraction ? NAN : sign * INFINITY;
  return sign * (exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24));
}

// For a value that the type holds exactly, and not as a subnormal.
inline uint16_t encode(Dtype dtype, float value) {
  if (dtype == Dtype::bfloat16) return std::bit_cast<uint32_t>(value) >> 16;
  if (std::isnan(value)) return 0x7e00;
  const int sign = std::signbit(value) << 15;
  if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : 0x7c00);
  int exponent;
  const int significand = std::frexp(std::abs(value), &exponent) * 2048;
  return sign | (exponent + 14) << 10 | (significand - 1024);
}

// An input in any of the three types, with NaN in its gaps.
class Input {
 public:
  Input(int64_t rows, int64_t columns, int64_t gap, Dtype dtype = Dtype::float32)
      : values(rows, columns, gap, NAN),
        bits_(rows, columns, gap, encode(dtype, NAN)),
        dtype_(dtype) {}

  void set(int64_t row, int64_t column, float value) {
    values[row][column] = value;
    bits_[row][column] = encode(dtype_, value);
  }

  void set_bits(int64_t row, int64_t column, uint16_t bits) {
    values[row][column] = decode(dtype_, bits);
    bits_[row][column] = bits;
  }

  Matrix matrix() const {
    const void* data = dtype_ == Dtype::float32 ? static_cast<void*>(values[0]) : bits_[0];
    return {data, values.rows, values.columns, values.stride, dtype_};
  }

  Table<float> values;

 private:
  Table<uint16_t> bits_;
  Dtype dtype_;
};

}  // namespace pyzsl::test
