#include "cpu/network.h"

#include <stdexcept>

namespace pyzsl::cpu {
namespace {

using Operation = Step::Operation;
using Source = Step::Source;

bool has_operand(const Step& step) {
  return step.operation == Operation::load || step.operation == Operation::add ||
         step.operation == Operation::multiply;
}

bool fits(const Step& step, int64_t width) {
  if (step.width < 0 || step.start < 0) return false;
  if (step.operation == Operation::linear) {
    return step.layer && step.layer->inputs() == width && step.layer->outputs() == step.width;
  }
  if (has_operand(step) && step.source == Source::constant) {
    if (std::ssize(step.values) != step.width) return false;
  }
  return step.operation == Operation::load || step.width == width;
}

int64_t deepest(const Network& network) {
  int64_t depth = 0;
  for (const Step& step : network.steps()) {
    if (step.layer) depth = std::max(depth, step.layer->depth());
  }
  return depth;
}

}  // namespace

Layer::Layer(const SearchKernels& kernels, View<const float> weight, const float* bias, Team& team)
    : inputs_(weight.columns), outputs_(weight.rows), panels_(kernels, outputs_, inputs_) {
  panels_.pack(weight, bias, packed_.reserve(panels_.size()), team);
}

Network::Network(const SearchKernels& kernels, std::vector<Step> steps, std::optional<Layer> head,
                 Activation activation)
    : kernels_(kernels), steps_(std::move(steps)), head_(std::move(head)), activation_(activation) {
  bool sound = !steps_.empty() && steps_.front().operation == Operation::load;
  int64_t width = 0;
  for (const Step& step : steps_) {
    sound = sound && fits(step, width);
    width = step.width;
  }
  if (!sound || (head_ && head_->inputs() != width)) {
    throw std::invalid_argument("the plan's steps do not fit together");
  }
}

int64_t Network::widest() const {
  return std::ranges::max_element(steps_, {}, &Step::width)->width;
}

int64_t Network::reach(Source source) const {
  int64_t columns = 0;
  for (const Step& step : steps_) {
    if (has_operand(step) && step.source == source) {
      columns = std::max(columns, step.start + step.width);
    }
  }
  return columns;
}

int64_t Network::work() const {
  int64_t total = (hidden() + 1) * (head_ ? outputs() + 1 : 1);
  for (const Step& step : steps_) total += step.width * (step.layer ? step.layer->inputs() : 1);
  return total;
}

std::optional<float> Network::leaky_sum() const {
  const auto is = [&](int index, Operation operation, Source source) {
    const Step& step = steps_[index];
    return step.operation == operation && step.source == source && step.start == 0;
  };
  if (head_ && steps_.size() == 3 && is(0, Operation::load, Source::sample) &&
      is(1, Operation::add, Source::klass) && steps_[2].operation == Operation::activate &&
      steps_[2].activation == Activation::leaky_relu) {
    return steps_[2].parameter;
  }
  return std::nullopt;
}

Trials::Trials(int64_t count, int64_t depth) {
  char* memory = memory_.reserve(count * bytes_each(depth));
  trials_.reserve(count);
  for (int64_t i = 0; i < count; ++i) trials_.push_back(new (memory + i * bytes_each(depth)) Trial);
}

Body::Body(const Network& network, View<const float> sample_terms, View<const float> class_terms,
           int64_t most)
    : network_(network),
      kernels_(network.kernels()),
      sample_terms_(sample_terms),
      class_terms_(class_terms),
      zeros_(network.widest()),
      rows_(std::min(most, kMostPairs)),
      operands_(room(), deepest(network)),
      steps_(network.steps().size() * room()) {
  const int64_t width = round_up(network.widest(), 64), stride = width + 16;
  own_ = {memory_.reserve(room() * stride), room(), width, stride};
  scratch_.reserve(width);
}

void Body::encode(const float* row, int64_t count, Trial& out) {
  kernels_.encode(row, zeros_.data(), count, 1, scratch_.data(), out);
}

std::span<const float* const> Body::run(std::span<const Pair> pairs) {
  const int64_t count = std::ssize(pairs);
  const auto end = network_.steps().end();
  float* steps = steps_.data();
  for (auto first = network_.steps().begin(); first != end; steps += room()) {
    const auto linear = std::find_if(
        first, end, [](const Step& step) { return step.operation == Operation::linear; });
    // All that lies between two layers is done while the row is in the L1 cache.
    for (int64_t i = 0; i < count; ++i) {
      if (steps == steps_.data() && i + 1 < count) prefetch(class_terms_, pairs[i + 1].klass);
      run_row({first, linear}, pairs[i], i);
      if (linear == end) continue;
      Trial& operand = *operands_.data()[i];
      operand.step = 0;
      encode(rows_[i], linear->layer->inputs(), operand);
      steps[i] = operand.step;
    }
    if (linear == end) break;
    run_layer(*linear->layer, count);
    first = linear + 1;
  }
  return {rows_.data(), pairs.size()};
}

void Body::run_row(std::span<const Step> steps, const Pair& pair, int64_t index) {
  const float*& row = rows_[index];
  float* out = own_[index];
  for (const Step& step : steps) {
    const float* operand = step.source == Source::sample  ? sample_terms_[pair.sample] + step.start
                           : step.source == Source::klass ? class_terms_[pair.klass] + step.start
                                                          : step.values.data();
    if (step.operation == Operation::load) {
      row = operand;
      continue;
    }
    if (step.operation == Operation::normalize) {
      kernels_.normalize(row, step.width, step.parameter, out);
    } else if (step.operation == Operation::activate) {
      kernels_.activate(row, step.width, step.activation, step.parameter, out);
    } else {
      kernels_.combine(row, operand, step.width, step.operation == Operation::multiply, out);
    }
    row = out;
  }
}

void Body::run_layer(const Layer& layer, int64_t count) {
  for (int64_t panel = 0; panel < layer.panels(); ++panel) {
    kernels_.project(operands_.data(), count, layer.panel(panel), own_);
  }
  for (int64_t i = 0; i < count; ++i) rows_[i] = own_[i];
}

}  // namespace pyzsl::cpu
