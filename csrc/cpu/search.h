// The gate without a normaliser, which needs only each side's k nearest classes.
//
// A distance is a sum of squares, so a class is dropped once its partial sum has passed the k-th
// best of its side. That changes no answer, and so the order in which threads finish does not.
#pragma once

#include "cpu/ops.h"
#include "cpu/panels.h"

namespace pyzsl::cpu {

struct Search {
  View<const float> x, sample_hidden;
  Matrix class_hidden;
  const Word* packed;  // by `Panels::pack`
  Activation activation;
  float negative_slope, scale;
  const uint8_t* seen;
  const uint8_t* present;  // optional: a class that is not present is passed over
  // Likely classes, which are tried first so that the limits start out tight; then the others.
  // A sample lists no class twice. Without candidates, `rest` is all that are not in `first`.
  Slots first, rest;
  View<const float> floor;  // optional, [2, B]: logits below it are of no interest
};

void search(const Search& search, const Panels& panels, const Ranking& out, Team& team);

}  // namespace pyzsl::cpu
