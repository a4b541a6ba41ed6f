#pragma once

#include <cstdint>
#include <memory>

namespace pyzsl::cpu {

// Uninitialised scratch memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  // Room for `count` items. Growing drops the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      // Aligned by hand: glibc is slow to reuse freed aligned blocks, and new pages cost faults.
      storage_.reset(new char[count * sizeof(T) + kLine]);
      capacity_ = count;
    }
    return data();
  }

  T* data() const {
    char* start = storage_.get();
    return reinterpret_cast<T*>(start + -reinterpret_cast<uintptr_t>(start) % kLine);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<char[]> storage_;
  int64_t capacity_ = 0;
};

}  // namespace pyzsl::cpu
