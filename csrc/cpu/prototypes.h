// The gate for a table of prototypes.
//
// A scan of the table's bytes bounds each logit from above. Only a class whose bound reaches the
// k-th best logit of its side is then measured, in double precision. So the answer is that of
// measuring every class, which is what happens where the bounds rule out too few.
#pragma once

#include "cpu/ops.h"
#include "cpu/rounding.h"

namespace pyzsl::cpu {

struct PrototypeSearch {
  View<const float> x, prototypes;
  Metric metric;
  double scale;
  const uint8_t *seen, *present;
  const float* prior;  // optional
  Slots slots;         // a sample lists no class twice
  // Optional: the first prototypes as `Rounding` has packed them, about this centre.
  View<const Word> panels;
  const float* centre;
};

// Returns how many pairs it has measured.
int64_t rank_prototypes(const PrototypeSearch& search, const PrototypeKernels& kernels,
                        const Ranking& out, Team& team);

}  // namespace pyzsl::cpu
