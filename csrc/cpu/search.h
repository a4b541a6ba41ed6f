// The gate without a normaliser, which needs only each side's k nearest classes.
//
// A class is dropped once its outputs so far show that it cannot reach the k-th best of its side.
// That changes no answer, and so the order in which threads finish does not.
#pragma once

#include "cpu/network.h"
#include "cpu/ops.h"

namespace pyzsl::cpu {

struct Search {
  View<const float> x;  // for the cosine, at length 1 or 0
  View<const float> sample_terms, class_terms;
  const uint8_t* seen;
  float scale = 1;
  Metric metric = Metric::sqeuclidean;
  const float* prior = nullptr;      // optional: added to each class's logit
  const uint8_t* present = nullptr;  // optional: a class that is not present is passed over
  // Likely classes, which are tried first so that the limits start out tight; then the others.
  // A sample lists no class twice. Without candidates, `rest` is all that are not in `first`.
  Slots first = {}, rest = {};
  View<const float> floor = {};  // optional, [2, B]: logits below it are of no interest
};

void search(const Search& search, const Network& network, const Ranking& out, Team& team);

}  // namespace pyzsl::cpu
