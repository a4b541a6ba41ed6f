// A first and much cheaper screen, for two layers around a leaky ReLU with linear outputs.
//
// Most of the way from a sample to a typical class lies along a few directions, which are chosen
// for that sample. The part along each is one product with the hidden row.
#pragma once

#include "cpu/scorer.h"

namespace pyzsl::cpu {

// For orthonormal directions U and a head W h + b.
struct Sieve {
  View<const float> weights;  // [B, H kSieveDirections], each sample's U W, transposed
  View<const float> offsets;  // [B, kSieveDirections], its U (b - x)
  // Rounding moves a class by at most `error`, plus this times the lengths of the pair's terms.
  float error_per_length, error;
};

// Searches all classes but `search.first` for the samples where it pays, and returns the others.
std::vector<int64_t> sift(const Search& search, const Network& network, const Sieve& sieve,
                          Leaders& leaders, Team& team);

}  // namespace pyzsl::cpu
