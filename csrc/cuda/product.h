// The pipelined product of a tile's hidden rows and weight rows.
#pragma once

#include "cuda/operands.h"

namespace pyzsl::cuda {

// A warp's operands for one step through a stage, on the tensor cores: 32 bytes of each row.
template <class Tile>
struct TensorStep {
  static constexpr int kCount = Tile::kChunks / 2;

  uint32_t hidden[kWarpRows / 16][4], weight[Tile::kWarpColumns / 16][4];

  // mma takes 16 hidden rows as upper left, lower left, upper right and lower right, and each
  // 8 weight rows as left and right.
  PYZSL_DEVICE void read(const char* hidden_tile, const char* weight_tile, int step) {
    const Seat<Tile> seat;
    const int row = seat.lane % 8, odd = seat.lane / 8 % 2, late = seat.lane / 16;
    read_rows(hidden, hidden_tile + Tile::offset(seat.warp_row + 8 * odd + row, 2 * step + late));
    read_rows(weight,
              weight_tile + Tile::offset(seat.warp_column + 8 * late + row, 2 * step + odd));
  }

  PYZSL_DEVICE void multiply(Sums<Tile>& sums) const {
    PYZSL_UNROLL
    for (int i = 0; i < kWarpRows / 16; ++i) {
      PYZSL_UNROLL
      for (int j = 0; j < Tile::kWarpColumns / 8; ++j) {
        const uint32_t* halves = weight[j / 2] + j % 2 * 2;
        mma<Tile::kPrecision>(sums.blocks[i][j], hidden[i], halves[0], halves[1]);
      }
    }
  }

 private:
  template <int kBlocks>
  static PYZSL_DEVICE void read_rows(uint32_t (&blocks)[kBlocks][4], const char* first) {
    PYZSL_UNROLL
    for (int i = 0; i < kBlocks; ++i) {
      load_matrices(blocks[i], first + 16 * i * Tile::kRowBytes);
      if constexpr (Tile::kPrecision == Precision::tf32) {
        // The tensor cores would truncate, which shrinks every product.
        PYZSL_UNROLL
        for (uint32_t& word : blocks[i]) word = round_to_tf32(word);
      }
    }
  }
};

// The same for true float32, which tensor cores do not have: 16 bytes of each row.
template <class Tile>
struct ScalarStep {
  static constexpr int kCount = Tile::kChunks;
  static constexpr int kRows = Sums<Tile>::kRows, kColumns = Sums<Tile>::kColumns;
  using Chunk = Vector<float, 4>;

  Chunk hidden[kRows], weight[kColumns];

  PYZSL_DEVICE void read(const char* hidden_tile, const char* weight_tile, int step) {
    const Seat<Tile> seat;
    PYZSL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      hidden[i] = load<Chunk>(hidden_tile + Tile::offset(seat.row, step) + 8 * i * Tile::kRowBytes);
    }
    PYZSL_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      weight[j] = load<Chunk>(weight_tile + Tile::offset(seat.column + j % 2, step) +
                              j / 2 * 8 * Tile::kRowBytes);
    }
  }

  PYZSL_DEVICE void multiply(Sums<Tile>& sums) const {
    PYZSL_UNROLL
    for (int unit = 0; unit < 4; ++unit) {
      PYZSL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        PYZSL_UNROLL
        for (int j = 0; j < kColumns; ++j)
          sums(i, j) += hidden[i].item[unit] * weight[j].item[unit];
      }
    }
  }
};

// While a stage is multiplied, the next one's hidden rows are formed, the terms of the one after
// are on their way to registers, and the weights of the next three to shared memory.
//
// A stage has one barrier, after its last read and before its last multiplication. That frees its
// buffers and publishes the next stage's, whose first read then has a multiplication to hide it.
//
// Half of the warps form their hidden rows just after a barrier, and half just before the next. A
// scheduler has one warp of each half, so one of them can multiply while the other forms.
template <class Tile>
PYZSL_DEVICE void multiply(HiddenFormer<Tile>& former, WeightCopier<Tile>& copier, int stages,
                           Sums<Tile>& sums) {
  using Step = std::conditional_t<Tile::kPrecision == Precision::float32, ScalarStep<Tile>,
                                  TensorStep<Tile>>;
  auto& shared = shared_memory<typename Tile::Shared>();
  constexpr int kAhead = Tile::kStages - 1;
  const bool early = thread_index() < kThreads / 2;
  const auto hidden = [&](unsigned stage) { return shared.hidden[stage % 2]; };
  const auto weight = [&](unsigned stage) { return shared.weight[stage % Tile::kStages]; };
  const auto copy = [&](int stage) {
    if (stage < stages) copier.copy(weight(stage));
    commit_copies();  // even of nothing, so that a wait always counts the same groups
  };
  const auto form = [&](int stage) {
    if (stage < stages) former.form(hidden(stage));
    if (stage + 1 < stages) former.fetch();
  };
  const auto publish = [&](int stage) {
    wait_copies<kAhead - 1>();
    sync_block();
    if (early) form(stage + 1);
  };

  former.fetch();
  PYZSL_UNROLL
  for (int stage = 0; stage < kAhead; ++stage) copy(stage);
  form(0);
  publish(0);
  Step steps[2];
  steps[0].read(hidden(0), weight(0), 0);

  for (int stage = 0; stage < stages; ++stage) {
    copy(stage + kAhead);
    PYZSL_UNROLL
    for (int step = 0; step < Step::kCount; ++step) {
      const bool last = step + 1 == Step::kCount;
      if (last && !early) form(stage + 1);
      if (last) publish(stage + 1);
      steps[(step + 1) % 2].read(hidden(stage + last), weight(stage + last), last ? 0 : step + 1);
      steps[step % 2].multiply(sums);
    }
  }
}

}  // namespace pyzsl::cuda
