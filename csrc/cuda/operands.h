// Brings the two operands of the product into shared memory, kDepth hidden units at a time.
#pragma once

#include "cuda/tile.h"

namespace pyzsl::cuda {

PYZSL_DEVICE int64_t class_at(View<const int64_t> candidates, int64_t sample, int64_t slot) {
  return candidates.data ? at(candidates[sample] + slot) : slot;
}

// Copies a tile's rows of the weight.
template <class Tile>
class WeightCopier {
 public:
  PYZSL_DEVICE WeightCopier(const Matrix& weight, int first_output) {
    const int row = thread_index() / Tile::kChunks, chunk = thread_index() % Tile::kChunks;
    from_ = static_cast<const char*>(weight.at(first_output + row, 0).data) + chunk * 16;
    jump_ = weight.stride * kRowsAtOnce * (Tile::kRowBytes / kDepth);
    to_ = Tile::offset(row, chunk);
  }

  // Starts to copy the next stage.
  PYZSL_DEVICE void copy(char* tile) {
    PYZSL_UNROLL
    for (int i = 0; i < Tile::kWidth / kRowsAtOnce; ++i) {
      copy_async(tile + to_ + i * kRowsAtOnce * Tile::kRowBytes, from_ + i * jump_);
    }
    from_ += Tile::kRowBytes;
  }

 private:
  static constexpr int kRowsAtOnce = kThreads / Tile::kChunks;
  const char* from_;
  int64_t jump_;
  int to_;
};

// Forms the hidden rows, once for all warps. A thread takes four hidden units of one quad.
//
// The terms wait in registers for a whole stage between `fetch` and `form`, as the bits that were
// read: to convert them any sooner would wait for the memory.
template <class Tile>
class HiddenFormer {
 public:
  PYZSL_DEVICE HiddenFormer(const Problem& p, int first_quad, int slots)
      : dtype_(p.class_hidden.dtype), hidden_(p.class_hidden.columns), slope_(p.negative_slope) {
    const int index = thread_index() / kSharers;
    const Quad quad(first_quad + index, p.x.rows);
    sample_ = p.sample_hidden[quad.sample];
    PYZSL_UNROLL
    for (int member = 0; member < kQuad; ++member) {
      // A slot without a class borrows the first, and its distance is thrown away.
      const int slot = quad.slot + member;
      const int64_t klass = slot < slots ? class_at(p.candidates, quad.sample, slot) : -1;
      classes_[member] = p.class_hidden.at(klass < 0 ? 0 : klass, 0).data;
    }
    const uintptr_t vector_bytes = kUnits * (dtype_ == Dtype::float32 ? 4 : 2);
    const bool aligned = reinterpret_cast<uintptr_t>(p.class_hidden.data) % vector_bytes == 0 &&
                         p.class_hidden.stride % kUnits == 0;
    vector_end_ = aligned ? hidden_ / kUnits * kUnits : 0;
    unit_ = thread_index() % kSharers * kUnits;
    const int byte = unit_ * (Tile::kRowBytes / kDepth);
    to_ = Tile::offset(row_of(index, 0), byte / 16) + byte % 16;
  }

  // Starts to read the next stage's terms.
  PYZSL_DEVICE void fetch() {
    sample_terms_ = load<Vector<float, kUnits>>(sample_ + unit_);
    if (dtype_ == Dtype::float32) {
      fetch_classes<uint32_t>();
    } else {
      fetch_classes<uint16_t>();
    }
    unit_ += kDepth;
  }

  PYZSL_DEVICE void form(char* tile) {
    if (dtype_ == Dtype::bfloat16) widen_classes<Dtype::bfloat16>();
    if (dtype_ == Dtype::float16) widen_classes<Dtype::float16>();
    PYZSL_UNROLL
    for (int member = 0; member < kQuad; ++member) {
      Vector<float, kUnits> hidden;
      PYZSL_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        const float input = sample_terms_.item[i] + from_bits(class_terms_[member][i]);
        hidden.item[i] = leaky_relu(input, slope_);
      }
      char* to = tile + to_ + row_of(0, member) * Tile::kRowBytes;
      if constexpr (Tile::kIs16Bit) {
        const auto [a, b, c, d] = hidden.item;
        store(to, Vector<uint32_t, 2>{round_pair<Tile::kPrecision>(a, b),
                                      round_pair<Tile::kPrecision>(c, d)});
      } else {
        store(to, hidden);
      }
    }
  }

 private:
  static constexpr int kSharers = kThreads / kQuads, kUnits = kDepth / kSharers;

  template <class Number>
  PYZSL_DEVICE void fetch_classes() {
    constexpr int kPerWord = 4 / sizeof(Number), kWords = kUnits / kPerWord;
    const auto from = [&](int member) {
      return static_cast<const Number*>(classes_[member]) + unit_;
    };
    if (unit_ < vector_end_) {
      PYZSL_UNROLL
      for (int member = 0; member < kQuad; ++member) {
        const auto words = load<Vector<uint32_t, kWords>>(from(member));
        PYZSL_UNROLL
        for (int i = 0; i < kWords; ++i) class_terms_[member][i] = words.item[i];
      }
      return;
    }
    // Misaligned rows, and the end of a row. Padding these would take memory for every class.
    PYZSL_UNROLL
    for (int member = 0; member < kQuad; ++member) {
      PYZSL_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        const uint32_t bits = unit_ + i < hidden_ ? at(from(member) + i) : 0;
        uint32_t& word = class_terms_[member][i / kPerWord];
        word = i % kPerWord ? word | bits << 16 : bits;
      }
    }
  }

  template <Dtype kDtype>
  PYZSL_DEVICE void widen_classes() {
    PYZSL_UNROLL
    for (auto& terms : class_terms_) {
      PYZSL_UNROLL
      for (int i = kUnits - 1; i >= 0; --i) {
        terms[i] = to_bits(widen<kDtype>(terms[i / 2] >> (i % 2 * 16)));
      }
    }
  }

  Dtype dtype_;
  int hidden_, vector_end_, unit_, to_;
  float slope_;
  const float* sample_;
  const void* classes_[kQuad];
  Vector<float, kUnits> sample_terms_ = {};
  uint32_t class_terms_[kQuad][kUnits] = {};
};

}  // namespace pyzsl::cuda
