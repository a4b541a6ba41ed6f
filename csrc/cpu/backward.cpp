// The backward pass recomputes a wave of counterfactuals and carries their gradients back.
// Every task owns the columns of the gradients that it adds to, so there are no atomics and no
// per-thread copies, and each sum has a fixed order.
#include <cmath>

#include "cpu/generator.h"

namespace pyzsl::cpu {
namespace {

// A wave's counterfactuals take about this many floats.
constexpr int64_t kWaveFloats = 1 << 20;

// Outputs in one task of the elementwise step.
constexpr int64_t kStripWidth = 64;

// A row stride of an odd number of cache lines, so that a column spreads over the cache's sets.
int64_t spread_stride(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

float* cell(View<float> gradient, int64_t row, int64_t column) {
  return gradient.data ? gradient[row] + column : nullptr;
}

// A gradient with a row for each sample. When a sample's slots span many waves, each wave's share
// is summed apart: added one by one, the terms of 100,000 classes would be lost to rounding.
class SampleGradient {
 public:
  explicit SampleGradient(View<float> total) : total_(total) {}

  void start(Range samples, bool apart) {
    samples_ = samples;
    share_.assign(apart && total_.data ? samples.count * total_.columns : 0, 0);
  }

  float* at(int64_t sample, int64_t column) {
    if (share_.empty()) return cell(total_, sample, column);
    return &share_[(sample - samples_.first) * total_.columns + column];
  }

  void finish(const Kernels& kernels) {
    for (int64_t i = 0; !share_.empty() && i < samples_.count; ++i) {
      kernels.add(&share_[i * total_.columns], total_.columns, total_[samples_.first + i]);
    }
  }

 private:
  View<float> total_;
  Range samples_{};
  std::vector<float> share_;
};

class Backward {
 public:
  Backward(const Problem& problem, const Gradients& out, Team& team)
      : p_(problem),
        out_(out),
        team_(team),
        generator_(problem, team),
        k_(generator_.kernels()),
        outputs_(problem.weight.rows),
        hidden_(problem.weight.columns),
        block_(std::clamp<int64_t>(round_up(ceil_div(hidden_, team.size()), k_.columns), k_.columns,
                                   k_.block_columns)),
        grad_x_(out.x),
        grad_sample_(out.sample_hidden) {}

  // grad_of(pair, distance) is the gradient of that pair's distance.
  template <class GradOf>
  void run(GradOf grad_of) {
    if (outputs_ == 0) return;
    const int64_t limit = std::clamp(kWaveFloats / outputs_, kTileRows, 4 * kTileRows);
    for_each_wave(p_.slots, limit, [&](const Wave& wave) {
      wave.list(p_.slots, {0, wave.size()}, pairs_);
      const int64_t count = pairs_.size();
      if (count == 0) return;
      by_pair_ = shape(by_pair_memory_, count, outputs_);
      if (out_.weight.data) by_output_ = shape(by_output_memory_, outputs_, count);
      generator_.generate(wave, pairs_, by_pair_);

      grad_distance_.clear();
      pulls_.clear();
      for (const Pair& pair : pairs_) {
        float distance;
        generator_.distances(pair.sample, {pair.slot, 1}, &distance);
        const float grad = grad_of(pair, distance);
        if (p_.metric == Metric::sqeuclidean) {
          grad_distance_.push_back(grad);
        } else {
          pulls_.push_back(generator_.pull(pair, distance, grad));
        }
      }
      const bool partial = wave.slots.count < p_.slots.count;
      grad_x_.start(wave.samples, partial);
      grad_sample_.start(wave.samples, partial);
      team_.run(ceil_div(outputs_, kStripWidth),
                [&](int64_t strip, int) { through_output(piece(strip, kStripWidth, outputs_)); });
      through_product();
      grad_x_.finish(k_);
      grad_sample_.finish(k_);
    });
  }

 private:
  static View<float> shape(Buffer<float>& memory, int64_t rows, int64_t columns) {
    const int64_t stride = spread_stride(columns);
    return {memory.reserve(rows * stride), rows, columns, stride};
  }

  // Turns a strip of the counterfactuals into the product's gradient, and transposes it.
  void through_output(Range strip) {
    constexpr int64_t kRows = 32;  // transposed while they are in the L1 cache
    float grad_bias[kStripWidth] = {};
    for (int64_t first = 0; first < by_pair_.rows; first += kRows) {
      const int64_t rows = std::min(kRows, by_pair_.rows - first);
      for (int64_t row = first; row < first + rows; ++row) {
        const int64_t sample = pairs_[row].sample;
        const auto carry = [&](auto kernel, auto arriving) {
          kernel(by_pair_[row] + strip.first, p_.x[sample] + strip.first, strip.count,
                 p_.activation, arriving, grad_x_.at(sample, strip.first), grad_bias);
        };
        if (p_.metric == Metric::sqeuclidean) {
          carry(k_.distance_backward, grad_distance_[row]);
        } else {
          carry(k_.similarity_backward, pulls_[row]);
        }
      }
      if (out_.weight.data) {
        k_.transpose({by_pair_[first] + strip.first, rows, strip.count, by_pair_.stride},
                     {by_output_[strip.first] + first, strip.count, rows, by_output_.stride});
      }
    }
    if (out_.bias.data) k_.add(grad_bias, strip.count, out_.bias.data + strip.first);
  }

  void through_product() {
    const int64_t blocks = ceil_div(hidden_, block_), tiles = ceil_div(outputs_, kTileRows);
    const int64_t hidden_tasks = out_.sample_hidden.data || out_.class_hidden.data ? blocks : 0;
    const int64_t weight_tasks = out_.weight.data ? blocks * tiles : 0;
    team_.run(hidden_tasks + weight_tasks, [&](int64_t task, int thread) {
      const Range units = piece(task % blocks, block_, hidden_);
      Product& product = generator_.product(thread);
      if (task < hidden_tasks) return hidden_gradients(units, product);
      const int64_t tile = (task - hidden_tasks) / blocks;
      weight_gradient(piece(tile, ceil_div(outputs_, tiles), outputs_), units, product);
    });
  }

  // grad_hidden = grad_product @ weight, added at once to each pair's sample and class.
  void hidden_gradients(Range units, Product& product) {
    const int64_t tiles = ceil_div(by_pair_.rows, kTileRows);
    for (int64_t index = 0; index < tiles; ++index) {
      const Range tile = piece(index, ceil_div(by_pair_.rows, tiles), by_pair_.rows);
      product.run(
          tile.count, units.count, outputs_,
          [&](int64_t row, Range depth, Word* out) {
            k_.encode(by_pair_[tile.first + row] + depth.first, depth.count, out);
          },
          [&](Range depth, Word* scratch, int64_t panel) {
            k_.pack(p_.weight.block(depth.first, depth.count, units.first, units.count), scratch,
                    panel);
            return scratch;
          },
          [&](int64_t row, const float* grad_hidden) {
            const Pair& pair = pairs_[tile.first + row];
            k_.hidden_backward(grad_hidden, p_.sample_hidden[pair.sample] + units.first,
                               p_.class_hidden.at(pair.klass, units.first), units.count,
                               p_.hidden(), grad_sample_.at(pair.sample, units.first),
                               cell(out_.class_hidden, pair.klass, units.first));
          });
    }
  }

  // grad_weight += grad_product.T @ hidden
  void weight_gradient(Range outputs, Range units, Product& product) {
    constexpr int64_t kRows = 8;  // of hidden, formed and then packed
    std::vector<float> hidden(kRows * units.count);
    product.run(
        outputs.count, units.count, by_output_.columns,
        [&](int64_t row, Range depth, Word* out) {
          k_.encode(by_output_[outputs.first + row] + depth.first, depth.count, out);
        },
        [&](Range depth, Word* scratch, int64_t panel) {
          for (int64_t first = 0; first < depth.count; first += kRows) {
            const int64_t rows = std::min(kRows, depth.count - first);
            for (int64_t i = 0; i < rows; ++i) {
              const Pair& pair = pairs_[depth.first + first + i];
              k_.hidden(p_.sample_hidden[pair.sample] + units.first,
                        p_.class_hidden.at(pair.klass, units.first), units.count, p_.hidden(),
                        &hidden[i * units.count]);
            }
            k_.pack({hidden.data(), rows, units.count, units.count, Dtype::float32},
                    scratch + first / k_.per_word * k_.columns, panel);
          }
          return scratch;
        },
        [&](int64_t row, const float* values) {
          k_.add(values, units.count, out_.weight[outputs.first + row] + units.first);
        });
  }

  const Problem& p_;
  const Gradients& out_;
  Team& team_;
  Generator generator_;
  const Kernels& k_;
  const int64_t outputs_, hidden_;
  const int64_t block_;  // hidden units in one task
  SampleGradient grad_x_, grad_sample_;
  std::vector<Pair> pairs_;
  std::vector<float> grad_distance_;  // for each pair, of a squared distance
  std::vector<Pull> pulls_;           // or else of a similarity
  Buffer<float> by_pair_memory_, by_output_memory_;
  View<float> by_pair_, by_output_;
};

}  // namespace

void distance_backward(const Problem& problem, View<const float> grad, const Gradients& out,
                       Team& team) {
  Backward(problem, out, team).run([&](const Pair& pair, float) {
    return grad[pair.sample][pair.slot];
  });
}

void loss_backward(const Problem& problem, const int64_t* target, float scale,
                   Normalizer<const float> normalizer, const float* grad, const Gradients& out,
                   Team& team) {
  // Smaller probabilities count as zero: their products would be subnormal, which is very slow.
  constexpr float kLeastLogProbability = -50;
  Backward(problem, out, team).run([&](const Pair& pair, float distance) {
    const int64_t b = pair.sample;
    const float log_p = (distance * -scale - normalizer.peak[b]) - normalizer.log_sum[b];
    const float probability = log_p < kLeastLogProbability ? 0 : std::exp(log_p);
    return grad[b] * scale * ((pair.klass == target[b]) - probability);
  });
}

}  // namespace pyzsl::cpu
