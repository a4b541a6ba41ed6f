// How a block of the distance kernel lays out its work and its shared memory.
#pragma once

#include "cuda/numbers.h"

namespace pyzsl::cuda {

constexpr int kThreads = 256;

// The eight warps form a grid over the tile, two along its pairs and four along its outputs.
constexpr int kWarpRows = 64, kWarpsAcross = 4;

// A quad is one sample and four adjacent slots. Quads are numbered with the sample changing
// fastest, so a tile reads few distinct rows of terms, and any batch size fills its tiles.
constexpr int kQuad = 4, kQuads = kPairs / kQuad;

struct Quad {
  int sample, slot;  // past the last quad, `slot` is out of range

  PYZSL_DEVICE Quad(int index, int samples)
      : sample(index % samples), slot(index / samples * kQuad) {}
};

// The row of the tile that holds a quad's member. The tensor cores give a thread every eighth row,
// which is then whole quads.
PYZSL_DEVICE int row_of(int quad, int member) {
  return quad / 8 * 8 * kQuad + member * 8 + quad % 8;
}

template <Precision kArithmetic, int kOutputs>
struct Tile {
  static constexpr Precision kPrecision = kArithmetic;
  static constexpr int kWidth = kOutputs, kWarpColumns = kWidth / kWarpsAcross;
  static constexpr bool kIs16Bit =
      kPrecision == Precision::bfloat16 || kPrecision == Precision::float16;
  static constexpr int kRowBytes = kDepth * (kIs16Bit ? 2 : 4);
  static constexpr int kChunks = kRowBytes / 16;
  static constexpr int kStages = 4;

  struct Shared {
    char weight[kStages][kWidth * kRowBytes];
    char hidden[2][kPairs * kRowBytes];
    float distances[kWarpsAcross][kPairs];
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "the most that every card from sm_80 on allows");

  // Where a row's 16-byte chunk lies. The same chunk of any eight adjacent rows falls in different
  // banks, and the pattern repeats every eight rows.
  static PYZSL_DEVICE int offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (row * kRowBytes / 128 % kChunks)) * 16;
  }
};

// The place of a thread in the tile's products. It has the rows `row + 8 i`, and the columns
// `column + 8 j` and their right neighbours.
template <class Tile>
struct Seat {
  int lane = thread_index() % kWarp;
  int warp_row = thread_index() / kWarp / kWarpsAcross * kWarpRows;
  int warp_across = thread_index() / kWarp % kWarpsAcross;
  int warp_column = warp_across * Tile::kWarpColumns;
  int row = warp_row + lane / 4, column = warp_column + lane % 4 * 2;
};

template <class Tile>
struct Sums {
  static constexpr int kRows = kWarpRows / 8, kColumns = Tile::kWarpColumns / 4;

  float blocks[kRows / 2][kColumns / 2][4] = {};  // of 16 by 8, as mma holds them

  // The distance of the thread's j-th column from its first.
  static PYZSL_DEVICE int column(int j) { return j / 2 * 8 + j % 2; }

  PYZSL_DEVICE float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }
};

}  // namespace pyzsl::cuda
