#include "cpu/generator.h"

#include <cmath>
#include <numeric>

#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

constexpr int64_t kPartialsPerThread = 1 << 16;

}  // namespace

Generator::Generator(const Problem& problem, Team& team)
    : problem_(problem),
      team_(team),
      kernels_(kernels_for(problem.weight.dtype)),
      weights_(kernels_, problem.weight, problem.packed),
      blocks_(ceil_div(problem.weight.rows, kernels_.block_columns)) {
  for (int thread = 0; thread < team.size(); ++thread) workers_.push_back({Product(kernels_), {}});
}

int64_t Generator::wave_limit() const {
  return std::max(kTileRows, kPartialsPerThread * team_.size() / std::max<int64_t>(blocks_, 1));
}

template <class Task>
void Generator::for_each_task(const Wave& wave, int64_t pairs, Task task) {
  wave_ = wave;
  partial_.reserve(blocks_ * wave.size());
  if (problem_.metric == Metric::cosine) squares_.reserve(blocks_ * wave.size());
  if (pairs == 0 || blocks_ == 0) return;
  // Every tile reads all the weights, so take the fewest that share out evenly among the threads.
  const Matrix& weight = problem_.weight;
  const int64_t fewest = ceil_div(pairs, tile_rows(weight.columns));
  const int64_t even = round_up(fewest, team_.size() / std::gcd<int64_t>(team_.size(), blocks_));
  const int64_t row_work = (weight.columns + 1) * ceil_div(weight.rows, blocks_);
  const int64_t worthwhile = pairs / std::max<int64_t>(kLeastTaskWork / row_work, kernels_.rows);
  const int64_t tiles = std::max(fewest, std::min(even, worthwhile));
  const int64_t rows = round_up(ceil_div(pairs, tiles), kernels_.rows);
  team_.run(ceil_div(pairs, rows) * blocks_, [&](int64_t index, int thread) {
    task(piece(index / blocks_, rows, pairs), index % blocks_, thread);
  });
}

void Generator::generate(const Wave& wave) {
  for_each_task(wave, wave.size(), [&](Range tile, int64_t block, int thread) {
    std::vector<Pair>& pairs = workers_[thread].pairs;
    wave.list(problem_.slots, tile, pairs);
    if (!pairs.empty()) run_tile(pairs, block, {}, thread);
  });
}

void Generator::generate(const Wave& wave, std::span<const Pair> pairs, View<float> generated) {
  for_each_task(wave, pairs.size(), [&](Range tile, int64_t block, int thread) {
    const View<float> rows{generated[tile.first], tile.count, generated.columns, generated.stride};
    run_tile(pairs.subspan(tile.first, tile.count), block, rows, thread);
  });
}

void Generator::run_tile(std::span<const Pair> pairs, int64_t block, View<float> generated,
                         int thread) {
  const Problem& p = problem_;
  const Range outputs = piece(block, kernels_.block_columns, p.weight.rows);
  product(thread).run(
      pairs.size(), outputs.count, p.weight.columns,
      [&](int64_t row, Range depth, Word* out) {
        const Pair& pair = pairs[row];
        kernels_.encode_hidden(p.sample_hidden[pair.sample] + depth.first,
                               p.class_hidden.at(pair.klass, depth.first), depth.count, p.hidden(),
                               out);
      },
      [&](Range depth, Word* scratch, int64_t panel) {
        return weights_.block(outputs, depth, scratch, panel);
      },
      [&](int64_t row, const float* values) {
        const Pair& pair = pairs[row];
        const int64_t place = block * wave_.size() + wave_.place(pair.sample, pair.slot);
        const auto measure = [&](auto kernel) {
          return kernel(values, p.bias + outputs.first, p.x[pair.sample] + outputs.first,
                        outputs.count, p.activation,
                        generated.data ? generated[row] + outputs.first : nullptr);
        };
        if (p.metric == Metric::sqeuclidean) {
          partial_.data()[place] = measure(kernels_.distance);
          return;
        }
        const Overlap overlap = measure(kernels_.similarity);
        partial_.data()[place] = -overlap.dot;
        if (p.metric == Metric::cosine) squares_.data()[place] = overlap.squares;
      });
}

void Generator::distances(int64_t sample, Range slots, float* out) const {
  const auto add_blocks = [&](int64_t offset, int64_t count) {
    const int64_t place = wave_.place(sample, slots.first + offset);
    std::fill_n(out + offset, count, 0.0f);
    for (int64_t block = 0; block < blocks_; ++block) {
      const float* partial = partial_.data() + block * wave_.size() + place;
      for (int64_t i = 0; i < count; ++i) out[offset + i] += partial[i];
    }
    if (problem_.metric != Metric::cosine) return;
    for (int64_t i = 0; i < count; ++i)
      out[offset + i] /= std::max(length(place + i), kLeastLength);
  };
  if (!problem_.slots.candidates) return add_blocks(0, slots.count);
  for (int64_t i = 0; i < slots.count; ++i) {
    if (problem_.slots.class_at(sample, slots.first + i) < 0) {
      out[i] = INFINITY;
    } else {
      add_blocks(i, 1);
    }
  }
}

float Generator::length(int64_t place) const {
  float squares = 0;
  for (int64_t block = 0; block < blocks_; ++block)
    squares += squares_.data()[block * wave_.size() + place];
  return std::sqrt(squares);
}

Pull Generator::pull(const Pair& pair, float distance, float grad_distance) const {
  if (problem_.metric == Metric::dot) return {-grad_distance, 0};
  const float size = length(wave_.place(pair.sample, pair.slot));
  if (size < kLeastLength) return {-grad_distance / kLeastLength, 0};
  return {-grad_distance / size, -grad_distance * distance / (size * size)};
}

}  // namespace pyzsl::cpu
