#include "cpu/queries.h"

#include <cmath>
#include <numeric>

namespace pyzsl::cpu {

void scan(const SearchKernels& kernels, const Layer& layer, Range panels, Trial& row,
          const float* lengths, float weight, float* out) {
  if (panels.count == 0) return;
  const Panel first = layer.panel(panels.first);
  const int64_t stride =
      panels.count > 1 ? layer.panel(panels.first + 1).weights - first.weights : 0;
  kernels.scan(row, first, stride, panels.count, lengths, weight, out);
}

void make_unit(std::span<float> row) {
  const auto square = [](double value) { return value * value; };
  const double length =
      std::sqrt(std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), square));
  const float factor = 1 / std::max<double>(length, kLeastLength);
  for (float& value : row) value *= factor;
}

Queries::Queries(const Network& network, const Components& components, Metric metric, Team& team)
    : network_(network), own_(components), metric_(metric) {
  const int64_t count = own_.basis.rows / centres();
  const std::vector<float> zeros(count);
  for (int64_t centre = 0; centre < centres(); ++centre) {
    const View<const float> basis{own_.basis[centre * count], count, own_.basis.columns,
                                  own_.basis.stride};
    bases_.emplace_back(network.kernels(), basis, zeros.data(), team);
  }
}

std::pair<int64_t, float> Queries::nearest_centre(const float* z) const {
  int64_t nearest = 0;
  double least = INFINITY;
  for (int64_t centre = 0; centre < centres(); ++centre) {
    const auto squared_gap = [](double a, double b) { return (a - b) * (a - b); };
    const double distance = std::transform_reduce(z, z + latents(), own_.centres[centre], 0.0,
                                                  std::plus(), squared_gap);
    if (distance < least) least = distance, nearest = centre;
  }
  return {nearest, std::sqrt(least)};
}

void Queries::shift(std::span<const Pair> all, View<const float> sample_terms,
                    View<const float> class_terms, float share, View<float> x) const {
  const SearchKernels& kernels = network_.kernels();
  const std::optional<Layer>& head = network_.head();
  const int64_t width = x.columns, stride = round_up(width, 64);
  const int64_t most = std::min<int64_t>(std::ssize(all), Body::kMostPairs);
  Body body(network_, sample_terms, class_terms, most);
  Trials trials(most, head ? head->depth() : 0);
  Buffer<float> memory;
  const View<float> outputs{memory.reserve(most * stride), most, width, stride};

  for (int64_t first = 0; first < std::ssize(all); first += most) {
    const auto pairs = all.subspan(first, std::min(most, std::ssize(all) - first));
    const std::span<const float* const> rows = body.run(pairs);
    for (size_t i = 0; head && i < rows.size(); ++i) {
      body.encode(rows[i], network_.hidden(), *trials.data()[i]);
    }
    for (int64_t panel = 0; head && panel < head->panels(); ++panel) {
      kernels.project(trials.data(), rows.size(), head->panel(panel), outputs);
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      float *output = outputs[i], *own = x[pairs[i].slot];
      kernels.activate(head ? output : rows[i], width, network_.activation(), 0, output);
      if (metric_ == Metric::cosine) make_unit({output, size_t(width)});
      for (int64_t d = 0; d < width; ++d) own[d] -= output[d] * share;
    }
  }
}

void Queries::project(std::span<const Question> questions, View<const float> x,
                      View<const float> sample_terms, View<const float> class_terms,
                      View<float> out) const {
  const SearchKernels& kernels = network_.kernels();
  const int64_t count = std::ssize(questions), width = x.columns, size = components();
  const bool on_class = questions.front().components;
  const int64_t anchors = on_class ? 1 : own_.anchors.rows;
  // Each row is an offset and then its anchor's components. The last one stays zero.
  const int64_t stride = width + round_up(size, 64);
  std::vector<float> memory((count + 1) * stride);
  const View<float> offsets{memory.data(), count, width, stride};
  std::vector<Pair> pairs;
  for (int64_t i = 0; i < count; ++i) {
    const Question& question = questions[i];
    std::copy_n(x[question.sample], width, offsets[i]);
    for (int64_t anchor = 0; anchor < anchors; ++anchor) {
      pairs.push_back({question.sample, i, on_class ? question.klass : anchor});
    }
  }
  // In a dot product, a shift of all classes is a constant.
  const bool shifts = metric_ != Metric::dot;
  if (shifts)
    shift(pairs, sample_terms, on_class ? class_terms : own_.anchors, 1.0f / anchors, offsets);

  Trials trial(1, bases_.front().depth());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t centre = questions[i].centre;
    float *offset = offsets[i], *found = out[i];
    for (int64_t d = 0; shifts && !on_class && d < width; ++d)
      offset[d] -= own_.anchored[centre][d];
    if (shifts && on_class) std::copy_n(questions[i].components, size, offset + width);
    kernels.encode(offset, offsets[count], width + size, 1, nullptr, **trial.data());
    scan(kernels, bases_[centre], {0, bases_[centre].panels()}, **trial.data(), offsets[count], 0,
         found);
  }
}

}  // namespace pyzsl::cpu
