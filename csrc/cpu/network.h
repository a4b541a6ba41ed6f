// A generator's plan, with its layers packed for the search. See pyzsl/nn/_plan.py.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/panels.h"
#include "cpu/wave.h"

namespace pyzsl::cpu {

class Layer {
 public:
  Layer(const SearchKernels& kernels, View<const float> weight, const float* bias, Team& team);

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int64_t depth() const { return panels_.depth(); }
  int64_t panels() const { return panels_.count(); }
  Panel panel(int64_t index) const { return panels_.at(packed_.data(), index); }
  const Panels& layout() const { return panels_; }
  const Word* packed() const { return packed_.data(); }

 private:
  int64_t inputs_, outputs_;
  Panels panels_;
  Buffer<Word> packed_;
};

// One operation on a pair's row.
struct Step {
  enum class Operation { load, add, multiply, linear, normalize, activate };
  enum class Source { constant, sample, klass };

  Operation operation;
  int64_t width;  // of the row afterwards
  // The operand of load, add and multiply: `values`, or the terms' columns from `start` on.
  Source source = Source::constant;
  int64_t start = 0;
  std::vector<float> values = {};
  Activation activation = Activation::identity;
  float parameter = 0;  // of the activation, or the eps of normalize
  std::optional<Layer> layer = {};
};

class Network {
 public:
  // Throws unless each step fits the row that the one before leaves.
  Network(const SearchKernels& kernels, std::vector<Step> steps, std::optional<Layer> head,
          Activation activation);

  const SearchKernels& kernels() const { return kernels_; }
  const std::vector<Step>& steps() const { return steps_; }
  const std::optional<Layer>& head() const { return head_; }
  Activation activation() const { return activation_; }

  int64_t hidden() const { return steps_.back().width; }
  int64_t outputs() const { return head_ ? head_->outputs() : hidden(); }
  int64_t widest() const;
  // The columns that the steps read of these terms.
  int64_t reach(Step::Source source) const;
  // Multiply-adds for one pair, roughly.
  int64_t work() const;
  // The slope, if the steps are leaky_relu(sample + class), which `encode` does in one pass.
  std::optional<float> leaky_sum() const;

 private:
  const SearchKernels& kernels_;
  std::vector<Step> steps_;
  std::optional<Layer> head_;
  Activation activation_;
};

// Room for trials whose rows have up to `depth` words.
class Trials {
 public:
  // An odd number of cache lines spreads the rows over the cache's sets.
  static int64_t bytes_each(int64_t depth) {
    return sizeof(Trial) * (1 + round_up(ceil_div(depth, 16), 2));
  }

  Trials(int64_t count, int64_t depth);

  Trial** data() { return trials_.data(); }

 private:
  Buffer<char> memory_;
  std::vector<Trial*> trials_;
};

// Starts to fetch a class's terms. Listed classes lie where the hardware cannot foresee them.
inline void prefetch(View<const float> class_terms, int64_t klass) {
  const int64_t count = std::min<int64_t>(class_terms.columns, 256);
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(class_terms[klass] + i);
}

// Takes pairs through a network's steps, on one thread.
class Body {
 public:
  // Enough pairs that a panel of weights, once fetched, is used many times.
  static constexpr int64_t kMostPairs = 120;

  Body(const Network& network, View<const float> sample_terms, View<const float> class_terms,
       int64_t most = kMostPairs);

  int64_t room() const { return std::ssize(rows_); }

  // Each pair's row after the last step, for up to `room()` pairs. They last until the next call.
  std::span<const float* const> run(std::span<const Pair> pairs);

  // The step to which integer kernels have rounded that pair's input to one of the layers.
  float step(int64_t layer, int64_t pair) const { return steps_[layer * room() + pair]; }

  // Puts such a row into a trial, as the operand of a product.
  void encode(const float* row, int64_t count, Trial& out);

 private:
  void run_row(std::span<const Step> steps, const Pair& pair, int64_t index);
  void run_layer(const Layer& layer, int64_t count);

  const Network& network_;
  const SearchKernels& kernels_;
  View<const float> sample_terms_, class_terms_;
  Buffer<float> memory_, scratch_;
  View<float> own_;
  std::vector<float> zeros_;
  // A row that no step has changed yet is read where it lies, among the terms.
  std::vector<const float*> rows_;
  Trials operands_;
  std::vector<float> steps_;
};

}  // namespace pyzsl::cpu
