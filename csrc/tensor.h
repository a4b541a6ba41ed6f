// Reads a tensor's address and layout through its Python attributes, so that nothing links
// libtorch.
//
// pyzsl.ops has already checked its arguments and explained any mistake. The checks here only keep
// a direct call from reaching memory that it does not own.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "common/activation.h"
#include "common/matrix.h"
#include "common/metric.h"

namespace pyzsl {

constexpr int64_t kAny = -1;
constexpr int kHost = -1;  // in place of a GPU's index

template <class T>
constexpr const char* dtype_name() {
  using Plain = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Plain, float>) return "torch.float32";
  if constexpr (std::is_same_v<Plain, double>) return "torch.float64";
  if constexpr (std::is_same_v<Plain, int64_t>) return "torch.int64";
  if constexpr (std::is_same_v<Plain, uint32_t>) return "torch.int32";
  if constexpr (std::is_same_v<Plain, uint8_t>) return "torch.bool";
}

// A matrix, or a vector seen as one row.
class Tensor {
 public:
  Tensor(pybind11::handle tensor, const char* name, int64_t rows, int64_t columns, int gpu = kHost)
      : name_(name) {
    if (gpu == kHost) {
      require(tensor.attr("is_cpu").cast<bool>(), "is not on the CPU");
    } else {
      require(tensor.attr("is_cuda").cast<bool>() && tensor.attr("get_device")().cast<int>() == gpu,
              "is not on the stream's GPU");
    }
    const pybind11::tuple shape = tensor.attr("shape"), strides = tensor.attr("stride")();
    require(shape.size() == 1 || shape.size() == 2, "is neither a vector nor a matrix");
    const size_t last = shape.size() - 1;
    rows_ = last ? shape[0].cast<int64_t>() : 1;
    columns_ = shape[last].cast<int64_t>();
    require((rows == kAny || rows == rows_) && (columns == kAny || columns == columns_),
            "has the wrong shape");
    dtype_ = pybind11::str(tensor.attr("dtype"));
    if (rows_ == 0 || columns_ == 0) {
      // Torch gives an empty tensor no address, and the kernels take null to mean "not wanted".
      static int64_t nothing;
      data_ = &nothing;
      return;
    }
    require(columns_ == 1 || strides[last].cast<int64_t>() == 1, "has gaps between its columns");
    stride_ = last ? strides[0].cast<int64_t>() : 0;
    data_ = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
    require(data_, "has no memory");
  }

  template <class T>
  View<T> view() const {
    require(dtype_ == dtype_name<T>(), "has the wrong dtype");
    return {static_cast<T*>(data_), rows_, columns_, stride_};
  }

  Matrix matrix() const {
    if (dtype_ == "torch.bfloat16") return {data_, rows_, columns_, stride_, Dtype::bfloat16};
    if (dtype_ == "torch.float16") return {data_, rows_, columns_, stride_, Dtype::float16};
    return {view<const float>().data, rows_, columns_, stride_, Dtype::float32};
  }

 private:
  void require(bool holds, const char* fault) const {
    if (!holds) throw pybind11::value_error(std::string(name_) + " " + fault);
  }

  const char* name_;
  std::string dtype_;
  void* data_ = nullptr;
  int64_t rows_, columns_, stride_ = 0;
};

// None gives a view without data.
template <class T>
View<T> optional_view(pybind11::handle tensor, const char* name, int64_t rows, int64_t columns,
                      int gpu = kHost) {
  return tensor.is_none() ? View<T>{} : Tensor(tensor, name, rows, columns, gpu).view<T>();
}

template <class T>
T* vector_of(pybind11::handle tensor, const char* name, int64_t size) {
  return Tensor(tensor, name, 1, size).view<T>().data;
}

inline Activation activation_named(const std::string& name) {
  if (name == "sigmoid") return Activation::sigmoid;
  if (name == "identity") return Activation::identity;
  if (name == "relu") return Activation::relu;
  if (name == "tanh") return Activation::tanh;
  if (name == "leaky_relu") return Activation::leaky_relu;
  if (name == "elu") return Activation::elu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "silu") return Activation::silu;
  throw pybind11::value_error("activation is unknown");
}

inline Metric metric_named(const std::string& name) {
  if (name == "sqeuclidean") return Metric::sqeuclidean;
  if (name == "cosine") return Metric::cosine;
  if (name == "dot") return Metric::dot;
  throw pybind11::value_error("metric is unknown");
}

}  // namespace pyzsl
