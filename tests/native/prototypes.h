// Seeded tables of prototypes, and their logits from plain loops.
#pragma once

#include "cpu/prototypes.h"
#include "reference.h"

namespace pyzsl::test {

// Rows lie up to 1 from `offset` in each column. Some classes are absent, and hold NaN.
struct PrototypeExample {
  static constexpr double kScale = 3;

  PrototypeExample(int64_t samples, int64_t classes, int64_t width, float offset, Random& random)
      : x(samples, width, width ? 2 : 0, NAN),
        prototypes(classes, width, width ? 3 : 0, NAN),
        prior(1, classes),
        seen(1, classes),
        present(1, classes) {
    const auto number = [&] { return between(random, -99999, 99999) * 1e-5f; };
    for (int64_t b = 0; b < samples; ++b) {
      std::generate_n(x[b], width, [&] { return offset + number(); });
    }
    for (int64_t c = 0; c < classes; ++c) {
      seen[0][c] = between(random, 0, 1);
      present[0][c] = between(random, 0, 9) > 0;
      prior[0][c] = between(random, 0, 9) ? number() / 100 : -INFINITY;
      if (present[0][c]) std::generate_n(prototypes[c], width, [&] { return offset + number(); });
    }
    if (samples > 2 && width) x[2][width - 1] = NAN;
  }

  float logit(Metric metric, int64_t sample, int64_t klass) const {
    if (klass < 0 || !present[0][klass]) return -INFINITY;
    double apart = 0, product = 0, own = 0, other = 0;
    for (int64_t i = 0; i < x.columns; ++i) {
      const double a = x[sample][i], b = prototypes[klass][i];
      apart += (a - b) * (a - b);
      product += a * b;
      own += a * a;
      other += b * b;
    }
    if (metric == Metric::cosine && own * other != 0) product /= std::sqrt(own * other);
    return kScale * (metric == Metric::sqeuclidean ? -apart : product) + prior[0][klass];
  }

  Lists lists(Metric metric, const cpu::Slots& slots, int64_t k) const {
    const Table<float> logits(slots.samples, slots.count);
    for (int64_t b = 0; b < slots.samples; ++b) {
      for (int64_t m = 0; m < slots.count; ++m) {
        logits[b][m] = logit(metric, b, slots.class_at(b, m));
      }
    }
    return ranking(logits, slots, seen[0], k);
  }

  Table<float> x, prototypes, prior;
  Table<uint8_t> seen, present;
};

}  // namespace pyzsl::test
