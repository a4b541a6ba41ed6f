// The CPU operations. Callers own all memory, and pass shapes that agree and indices in range.
#pragma once

#include <optional>
#include <span>

#include "cpu/kernels.h"
#include "cpu/team.h"

namespace pyzsl::cpu {

// The classes that each sample tries, by slot: all of them in order, or its candidates.
struct Slots {
  int64_t samples = 0, count = 0;
  std::optional<View<const int64_t>> candidates = {};  // -1 marks an empty slot

  int64_t class_at(int64_t sample, int64_t slot) const {
    return candidates ? (*candidates)[sample][slot] : slot;
  }
};

struct Problem {
  View<const float> x, sample_hidden;
  Matrix class_hidden, weight;
  const float* bias;
  Slots slots;
  Activation activation;
  float negative_slope;               // or ELU's alpha
  std::span<const Word> packed = {};  // optional, from pack_weight
  Activation hidden_activation = Activation::leaky_relu;
  Metric metric = Metric::sqeuclidean;

  Hidden hidden() const { return {hidden_activation, negative_slope}; }
};

// Zeroed by the caller. One without data is not computed.
struct Gradients {
  View<float> x, sample_hidden, class_hidden, weight, bias;
};

// Each sample's log(sum(exp(logit))), as peak + log_sum.
template <class T>
struct Normalizer {
  T* peak = nullptr;
  T* log_sum = nullptr;
};

// A row of best seen classes for each sample, then a row of unseen ones for each; best first. A
// sample with a NaN logit gets NaN and -1 throughout. The normaliser is computed if it has memory.
struct Ranking {
  View<float> logits;
  View<int64_t> classes;
  Normalizer<float> normalizer;
};

int64_t packed_size(const Matrix& weight);
void pack_weight(const Matrix& weight, std::span<Word> out, Team& team);

void distance(const Problem& problem, View<float> out, Team& team);
void distance_backward(const Problem& problem, View<const float> grad, const Gradients& out,
                       Team& team);

// For the loss and the gate, no sample has a class in two slots. For the loss, one has its target.
void loss(const Problem& problem, const int64_t* target, float scale, float* out,
          Normalizer<float> normalizer, Team& team);
void loss_backward(const Problem& problem, const int64_t* target, float scale,
                   Normalizer<const float> normalizer, const float* grad, const Gradients& out,
                   Team& team);

void rank_counterfactuals(const Problem& problem, const uint8_t* seen, float scale,
                          const Ranking& out, Team& team);
void rank_logits(const Matrix& logits, const uint8_t* seen, const Ranking& out, Team& team);

}  // namespace pyzsl::cpu
