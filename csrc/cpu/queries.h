// Turns samples and their latents into queries of the index. See pyzsl/nn/_index.py.
#pragma once

#include "cpu/network.h"

namespace pyzsl::cpu {

// All in the order in which the network gives its outputs.
struct Components {
  View<const float> centres;   // [J, Z]
  View<const float> basis;     // [J * R, D + R]: each row goes on with that of the Gram matrix
  View<const float> anchored;  // [J, D]
  View<const float> anchors;   // their class terms
};

// What one query is made of.
struct Question {
  int64_t sample, centre;
  // A class to anchor it on, with its components. Without them, the index's own anchors serve.
  int64_t klass = -1;
  const float* components = nullptr;
};

class Queries {
 public:
  // The views must outlive it.
  Queries(const Network& network, const Components& components, Metric metric, Team& team);

  const Network& network() const { return network_; }
  Metric metric() const { return metric_; }
  int64_t latents() const { return own_.centres.columns; }
  int64_t centres() const { return own_.centres.rows; }
  int64_t components() const { return bases_.front().outputs(); }

  // With its distance.
  std::pair<int64_t, float> nearest_centre(const float* z) const;

  // Writes to a row of `out` the components of each sample's offset from its centre's mean. Rows
  // have room for a multiple of 64 numbers. Either every question has a class, or none has.
  void project(std::span<const Question> questions, View<const float> x,
               View<const float> sample_terms, View<const float> class_terms,
               View<float> out) const;

 private:
  // Takes `share` of each pair's output off the row of `x` that is its slot.
  void shift(std::span<const Pair> all, View<const float> sample_terms,
             View<const float> class_terms, float share, View<float> x) const;

  const Network& network_;
  const Components own_;
  const Metric metric_;
  std::vector<Layer> bases_;
};

// `SearchKernels::scan`, over some of a layer's panels.
void scan(const SearchKernels& kernels, const Layer& layer, Range panels, Trial& row,
          const float* lengths, float weight, float* out);

// To length 1, as torch.nn.functional.normalize does.
void make_unit(std::span<float> row);

}  // namespace pyzsl::cpu
