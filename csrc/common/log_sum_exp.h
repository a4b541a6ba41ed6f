#pragma once

#include <math.h>

#include "common/inline.h"

namespace pyzsl {

// A running log(sum(exp(logit))), held as peak + log(sum). The two parts stay apart because
// logits reach the thousands, where adding them would round away a small loss.
struct LogSumExp {
  float peak = -INFINITY;
  double sum = 0;

  PYZSL_INLINE void merge(LogSumExp other) {
    if (other.peak > peak) {
      sum *= ::exp(double{peak} - other.peak);
      peak = other.peak;
    } else if (other.peak < peak) {
      other.sum *= ::exp(double{other.peak} - peak);
    }
    sum += other.sum;
  }

  PYZSL_INLINE float log_sum() const { return static_cast<float>(::log(sum)); }
};

}  // namespace pyzsl
