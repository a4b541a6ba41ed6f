#pragma once

#include <math.h>
#include <stdint.h>

#include "common/inline.h"

namespace pyzsl {

// The k best classes offered so far, as a heap in the caller's arrays with the worst at its root.
// Ties go to the lower class, so the result does not depend on the order of the offers.
// An empty place is (-inf, -1), which also beats any class whose logit is -inf.
struct TopK {
  float* logits;
  int64_t* classes;
  int64_t k;

  PYZSL_INLINE void fill(float logit) const {
    for (int64_t i = 0; i < k; ++i) put(i, logit, -1);
  }

  PYZSL_INLINE float worst() const { return logits[0]; }

  PYZSL_INLINE bool admits(float logit, int64_t index) const { return beats(logit, index, 0); }

  PYZSL_INLINE void offer(float logit, int64_t index) const {
    if (admits(logit, index)) replace_root(logit, index, k);
  }

  PYZSL_INLINE void merge(TopK other) const {
    for (int64_t i = 0; i < other.k; ++i) offer(other.logits[i], other.classes[i]);
  }

  // Puts the best first. No offer may follow.
  PYZSL_INLINE void sort() const {
    for (int64_t last = k - 1; last > 0; --last) {
      const float logit = logits[last];
      const int64_t index = classes[last];
      put(last, logits[0], classes[0]);
      replace_root(logit, index, last);
    }
  }

 private:
  PYZSL_INLINE bool beats(float logit, int64_t index, int64_t place) const {
    return logit > logits[place] || (logit == logits[place] && index < classes[place]);
  }

  PYZSL_INLINE void put(int64_t place, float logit, int64_t index) const {
    logits[place] = logit;
    classes[place] = index;
  }

  PYZSL_INLINE void replace_root(float logit, int64_t index, int64_t size) const {
    int64_t place = 0;
    for (int64_t child = 1; child < size; child = 2 * place + 1) {
      if (child + 1 < size && beats(logits[child], classes[child], child + 1)) ++child;
      if (!beats(logit, index, child)) break;
      put(place, logits[child], classes[child]);
      place = child;
    }
    put(place, logit, index);
  }
};

}  // namespace pyzsl
