// The search of all classes under the squared distance, behind a cheaper one that screens them.
//
// The screen takes one sample at a time, and begins with the outputs in which that sample differs
// most from typical classes. It may run in 16-bit integers. If its outputs are
// within e of the network's, and some of them are further than sqrt(limit) + e from the sample, the
// class cannot reach its list. The network scores all others, so the answer is that of `search`.
#pragma once

#include "cpu/sieve.h"

namespace pyzsl::cpu {

struct Screen {
  const Network& network;  // which may be the one that scores, and has its outputs in that order
  // e is `error`, plus each of these times the step to which a layer's input has been rounded.
  // They end with the head's. With just that one, the screen takes its rows from the other network.
  std::vector<float> error_per_step;
  float error;
  std::optional<Sieve> sieve = {};  // which takes the samples that suit it
};

// `search.rest` is all classes.
void screened_search(const Search& search, const Network& network, const Screen& screen,
                     const Ranking& out, Team& team);

}  // namespace pyzsl::cpu
