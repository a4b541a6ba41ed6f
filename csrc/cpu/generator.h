#pragma once

#include <vector>

#include "cpu/wave.h"
#include "cpu/weights.h"

namespace pyzsl::cpu {

// Generates a wave's counterfactuals tile by tile, and keeps each one's distance to its sample.
//
// A task is a tile of pairs times a block of outputs, so even one sample with few classes fills
// the team. Each block leaves a partial distance, and these are added in a fixed order. A distance
// is therefore the same to the bit whatever the batch, the candidates or the number of threads.
class Generator {
 public:
  Generator(const Problem& problem, Team& team);

  const Kernels& kernels() const { return kernels_; }
  Product& product(int thread) { return workers_[thread].product; }

  // The most pairs in a wave whose counterfactuals are not kept.
  int64_t wave_limit() const;

  void generate(const Wave& wave);

  // Also keeps the counterfactuals of `pairs`, which lists the whole wave, one in each row.
  void generate(const Wave& wave, std::span<const Pair> pairs, View<float> generated);

  // Distances from the latest wave: +inf for an empty slot.
  void distances(int64_t sample, Range slots, float* out) const;

  // For a similarity: what the gradient of a pair's distance, in the latest wave, means for its
  // rows.
  Pull pull(const Pair& pair, float distance, float grad_distance) const;

 private:
  struct alignas(64) Worker {
    Product product;
    std::vector<Pair> pairs;
  };

  template <class Task>
  void for_each_task(const Wave& wave, int64_t pairs, Task task);
  void run_tile(std::span<const Pair> pairs, int64_t block, View<float> generated, int thread);
  float length(int64_t place) const;

  const Problem& problem_;
  Team& team_;
  const Kernels& kernels_;
  Weights weights_;
  int64_t blocks_;
  std::vector<Worker> workers_;
  Wave wave_{};
  Buffer<float> partial_;  // [blocks, wave]
  Buffer<float> squares_;  // likewise, of the counterfactuals, for the cosine
};

}  // namespace pyzsl::cpu
