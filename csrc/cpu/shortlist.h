// The approximate gate in one call: from samples and latents to lists and labels.
//
// pyzsl/nn/_shortlist.py describes the method, and is its plain definition.
#pragma once

#include "cpu/cells.h"
#include "cpu/queries.h"

namespace pyzsl::cpu {

// What is prepared for one catalogue.
struct Shortlist {
  const Queries* queries;
  const Network* rough;    // optional: the same in int8, which screens the later rounds
  const Network* fine;     // optional: the same in float32, which settles bfloat16's close calls
  View<const float> rows;  // the index's, which begin with each class's components
  const Roster* roster;    // optional: of the first classes' cells
  std::vector<const Segment*> segments;  // which cover the other classes in their order
  const int64_t* order;                  // optional: of the network's outputs
  View<const float> latent_weight;       // optional, [Z, terms]: the samples' branch
  const double* latent_bias;
  View<const float> class_terms;
  const uint8_t* seen;
  const float* prior;    // optional
  const float* offsets;  // optional: the prior, or -inf for a class that is not present
  const uint8_t* far;    // optional: classes among which the estimates are blind
};

struct ShortlistCall {
  View<const float> x, z;
  View<const float> sample_terms;  // needed without a `latent_weight`
  int64_t k;
  float scale, margin;  // a margin of NaN asks for both sides' whole lists
  // With `deviations` below zero each side tries so many classes. Otherwise they are the most that
  // a sample tries before it is left to the full search.
  BySide<int64_t> sizes;
  float deviations, most_distance, most_spread, most_latent_distance;
  float reach;  // see `Probe`
};

// A row for each sample. Where `unresolved` is set, the others but `work` mean nothing.
struct Answers {
  BySide<View<float>> logits;
  BySide<View<int64_t>> classes;
  int64_t* label;
  bool *is_seen, *unresolved;
  float* log_odds;
  // The classes tried, the least distance, the estimates' spread, the latent's distance from its
  // centre, and the classes estimated.
  View<float> work;
};

void gate_by_shortlist(const Shortlist& shortlist, const ShortlistCall& call, const Answers& out,
                       Team& team);

}  // namespace pyzsl::cpu
