// What an instruction set provides for the search of a table of prototypes.
#pragma once

#include "common/metric.h"
#include "cpu/trials.h"

namespace pyzsl::cpu {

// A rounded sample and a rounded prototype have so many terms each, besides their steps.
constexpr int kBoundTerms = 4;
// Samples that are measured against a prototype together.
constexpr int kMeasuredTogether = 4;

// A sample in unsigned bytes. With a prototype's step, terms and prior, their logit is at most
//   step * step' * (the product of their bytes) + terms . terms' + constant + prior'.
struct RoundedSample {
  const Word* words;
  double step, terms[kBoundTerms], constant;
};

// A panel holds `columns` prototypes: a row of doubles for their steps, one for each of their
// terms, and then their signed bytes as [depth, columns] words.
constexpr int kPanelHeadWords = 2 * (1 + kBoundTerms);

struct PrototypeKernels {
  int columns;
  int levels;  // the largest byte of a sample

  // out[sample, column] = the bound on the logit. `next`, if it is set, is fetched meanwhile.
  void (*bound)(const RoundedSample* const* samples, int count, const Word* panel, int depth,
                const double* priors, const Word* next, View<float> out);

  // The distance of up to kMeasuredTogether samples, each the same to the bit as if it were alone.
  // They are padded with zeros to a multiple of 16 numbers, and for the cosine have length 1.
  void (*measure)(Metric metric, const double* const* samples, int count, const float* prototype,
                  int64_t width, double* out);
};

extern const PrototypeKernels kPortablePrototypes, kNeonDotPrototypes, kAvx2Prototypes,
    kVnniPrototypes;

}  // namespace pyzsl::cpu
