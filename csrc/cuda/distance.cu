// Generates a tile of counterfactuals on chip, and reduces it at once to its part of the distances.
#include <math.h>

#include "cuda/product.h"

namespace pyzsl::cuda {
namespace {

struct Math {
  static PYZSL_INLINE float splat(float value) { return value; }
  static PYZSL_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static PYZSL_INLINE float abs(float value) { return fabsf(value); }
  static PYZSL_INLINE float max(float kept_if_nan, float other) {
    return other > kept_if_nan ? other : kept_if_nan;
  }
  static PYZSL_INLINE float exp(float value) { return expf(value); }
  static PYZSL_INLINE float exp2(float value) { return exp2f(value); }
};

struct Generation {
  Problem problem;
  int slots, output_tiles, stages;
  View<float> parts;
};

// Each of the thread's rows gets its squared error over the thread's columns.
template <Activation kActivation, class Tile>
PYZSL_DEVICE void add_errors(const Problem& p, int first_quad, int first_output, Sums<Tile>& sums,
                             float (&errors)[Sums<Tile>::kRows]) {
  const Seat<Tile> seat;
  const int first = first_output + seat.column, left = p.x.columns - first;
  PYZSL_UNROLL
  for (int row = 0; row < Sums<Tile>::kRows; row += kQuad) {
    const int quad = seat.warp_row / kQuad + row / kQuad * 8 + seat.lane / 4;
    const float* x = p.x[Quad(first_quad + quad, p.x.rows).sample] + first;
    PYZSL_UNROLL
    for (int j = 0; j < Sums<Tile>::kColumns; ++j) {
      // Selects, because a branch for each column would wait for each column's loads.
      const int column = Sums<Tile>::column(j);
      const bool real = column < left;
      const float bias = real ? at(p.bias + first + column) : 0, aim = real ? at(x + column) : 0;
      PYZSL_UNROLL
      for (int i = row; i < row + kQuad; ++i) {
        const float error = activate<Math>(kActivation, sums(i, j) + bias) - aim;
        errors[i] = real ? errors[i] + error * error : errors[i];
      }
    }
  }
}

template <class Tile>
PYZSL_KERNEL(kThreads, 1)
void generate(const Generation work) {
  const Problem& p = work.problem;
  // Neighbouring blocks share their pairs, whose terms are then still in the cache.
  const int output_tile = block_index() % work.output_tiles;
  const int first_output = output_tile * Tile::kWidth;
  const int first_quad = block_index() / work.output_tiles * kQuads;

  Sums<Tile> sums;
  if (work.stages > 0) {
    HiddenFormer<Tile> former(p, first_quad, work.slots);
    WeightCopier<Tile> copier(p.weight, first_output);
    multiply(former, copier, work.stages, sums);
  }

  float errors[Sums<Tile>::kRows] = {};
  if (p.activation == Activation::sigmoid) {
    add_errors<Activation::sigmoid>(p, first_quad, first_output, sums, errors);
  } else if (p.activation == Activation::relu) {
    add_errors<Activation::relu>(p, first_quad, first_output, sums, errors);
  } else if (p.activation == Activation::tanh) {
    add_errors<Activation::tanh>(p, first_quad, first_output, sums, errors);
  } else {
    add_errors<Activation::identity>(p, first_quad, first_output, sums, errors);
  }

  const Seat<Tile> seat;
  auto& distances = shared_memory<typename Tile::Shared>().distances;
  PYZSL_UNROLL
  for (int i = 0; i < Sums<Tile>::kRows; ++i) {
    errors[i] += shuffle_xor(errors[i], 1);
    errors[i] += shuffle_xor(errors[i], 2);
    if (seat.lane % 4 == 0) at(&distances[seat.warp_across][seat.row + 8 * i]) = errors[i];
  }
  sync_block();

  const int index = thread_index() / kQuad, member = thread_index() % kQuad;
  const Quad quad(first_quad + index, p.x.rows);
  const int slot = quad.slot + member;
  if (index >= kQuads || slot >= work.slots) return;
  float total = 0;
  for (const auto& column : distances) total += at(&column[row_of(index, member)]);
  const bool empty = class_at(p.candidates, quad.sample, slot) < 0;
  at(work.parts[output_tile * p.x.rows + quad.sample] + slot) = empty ? INFINITY : total;
}

struct Addition {
  View<float> parts, out;
};

// In one order for every pair, so that equal classes tie exactly.
PYZSL_KERNEL(kThreads, 1) void add_parts(const Addition work) {
  const int pair = block_index() * kThreads + thread_index(), slots = work.out.columns;
  const int sample = pair / slots, slot = pair % slots;
  if (sample >= work.out.rows) return;
  float total = 0;
  for (int64_t row = sample; row < work.parts.rows; row += work.out.rows) {
    total += at(work.parts[row] + slot);
  }
  at(work.out[sample] + slot) = total;
}

template <Precision kPrecision, int kWidth>
void launch_generate(const Generation& work, Stream stream) {
  using Shape = Tile<kPrecision, kWidth>;
  const int64_t quads = work.problem.x.rows * ceil_div(work.slots, kQuad);
  launch(generate<Shape>, ceil_div(quads, kQuads) * work.output_tiles, kThreads,
         sizeof(typename Shape::Shared), stream, work);
}

template <Precision kPrecision>
void launch_generate(const Generation& work, int width, Stream stream) {
  if (width == kWide) return launch_generate<kPrecision, kWide>(work, stream);
  launch_generate<kPrecision, kNarrow>(work, stream);
}

}  // namespace

int tile_width(Dtype dtype, int64_t outputs, int64_t pairs, int device) {
  // A wide tile forms each hidden row half as often, which is worth a little more padding.
  const bool fits = 4 * round_up(outputs, kWide) <= 5 * round_up(outputs, kNarrow);
  const bool fills = ceil_div(pairs, kPairs) * ceil_div(outputs, kWide) >= multiprocessors(device);
  return dtype != Dtype::float32 && fits && fills ? kWide : kNarrow;
}

void distance(const Problem& problem, int width, bool tf32, View<float> parts, View<float> out,
              Stream stream) {
  const int tiles = problem.weight.rows / width;
  // Without classes, every slot is empty and there is no row to borrow.
  const int stages = problem.class_hidden.rows ? problem.weight.columns / kDepth : 0;
  const Generation work{problem, static_cast<int>(out.columns), tiles, stages,
                        tiles > 1 ? parts : out};
  if (problem.weight.dtype == Dtype::bfloat16) {
    launch_generate<Precision::bfloat16>(work, width, stream);
  } else if (problem.weight.dtype == Dtype::float16) {
    launch_generate<Precision::float16>(work, width, stream);
  } else if (tf32) {
    launch_generate<Precision::tf32, kNarrow>(work, stream);
  } else {
    launch_generate<Precision::float32, kNarrow>(work, stream);
  }
  if (tiles > 1) {
    launch(add_parts, ceil_div(out.rows * out.columns, kThreads), kThreads, 0, stream,
           Addition{parts, out});
  }
}

}  // namespace pyzsl::cuda
