#include "cpu/prototypes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/dispatch.h"
#include "cpu/reduce.h"

namespace pyzsl::cpu {
namespace {

// The classes in a task, and the samples that go through the table together. The bytes of both,
// and their bounds, stay in the L2 cache.
constexpr int64_t kBlock = 256, kGroup = 128;
// The table is taken in stages, between which the lists are brought up to date. The first has so
// many classes for each place in a list, and each later one multiplies the classes done.
constexpr int64_t kFirstStagePerK = 32, kGrowth = 8;
// With fewer classes for each place in a list, choosing among them costs more than measuring all.
constexpr int64_t kLeastScanPerK = 128;
// The pairs that a stage may scan, and measure without a scan. They bound its memory.
constexpr int64_t kMostScanned = 1 << 21, kMostDense = 1 << 18;
// Fetching a class to measure it for one sample costs as much as measuring so many in a row.
constexpr int64_t kFetchCost = 16;
// Even good bounds leave up to so many classes of a stage for each place in a list.
constexpr int64_t kUsualPerK = 24;

struct Sample : RoundedSample {
  int64_t index;
  const double* x;
  bool finite, spoilt = false;
  float floors[2] = {};              // as they were when the stage began
  int64_t measured = 0, latest = 0;  // in all, and in the latest stage
};

struct Contender {
  float bound;
  int64_t klass;

  // The likeliest comes first.
  bool operator<(const Contender& other) const { return bound > other.bound; }
};

// What one thread has found in a stage.
struct alignas(64) Findings {
  Buffer<float> bounds;
  std::vector<std::vector<Contender>> contenders;  // for each scanned sample and each side
};

// A step that visits every block once, and spreads any run of visits over the table. Otherwise a
// table in order of side would show the second side first to a long stage, with no floor to apply.
int64_t scattering_step(int64_t blocks) {
  int64_t step = 0.618 * blocks;
  while (std::gcd(step, blocks) > 1) ++step;
  return step;
}

class PrototypeRanker {
 public:
  PrototypeRanker(const PrototypeSearch& search, const PrototypeKernels& kernels,
                  const Ranking& out, Team& team)
      : s_(search),
        kernels_(kernels),
        row_kernels_(kernels_for(Dtype::float32)),
        team_(team),
        all_{search.x.rows, search.prototypes.rows},
        one_lane_(Slots{all_.samples, 0}, team),
        ranking_(row_kernels_, all_, search.seen, one_lane_, out),
        k_(out.logits.columns),
        width_(search.x.columns),
        blocks_(ceil_div(all_.count, kBlock)),
        step_(scattering_step(blocks_)),
        findings_(team.size()) {
    const bool needs_all = out.normalizer.peak || all_.count < kLeastScanPerK * k_;
    if (s_.panels.rows && width_ && !s_.slots.candidates && !needs_all) {
      rounding_.emplace(kernels, s_.metric, std::span(s_.centre, width_));
    }
  }

  int64_t run() {
    int64_t measured = 0;
    for (int64_t group = 0; group * kGroup < all_.samples; ++group) {
      prepare(piece(group, kGroup, all_.samples));
      s_.slots.candidates ? rank_listed() : rank_in_stages();
      for (const Sample& sample : samples_) measured += sample.measured;
    }
    ranking_.finish();
    return measured;
  }

 private:
  void prepare(Range group) {
    const int64_t stride = round_up(width_, 16), depth = rounding_ ? rounding_->depth() : 0;
    numbers_.reserve(2 * group.count * stride);
    words_.reserve(group.count * depth);
    samples_.assign(group.count, {});
    one_lane_.for_each(group.count, 2 * width_, [&](int64_t i) {
      Sample& sample = samples_[i];
      double* x = numbers_.data() + 2 * i * stride;
      sample.index = group.first + i;
      sample.x = x;
      widen_for(s_.metric, {s_.x[sample.index], size_t(width_)}, x);
      std::fill(x + width_, x + stride, 0);
      sample.finite = std::all_of(x, x + width_, [](double v) { return std::isfinite(v); });
      if (!rounding_ || !sample.finite) return;
      RoundedSample& rounded = sample;
      rounded = rounding_->sample(x, s_.scale, x + stride, words_.data() + i * depth);
    });
    scanned_.clear();
    dense_.clear();
    for (Sample& sample : samples_) (sample.words ? scanned_ : dense_).push_back(&sample);
  }

  Range block(int64_t visit) const { return piece(visit * step_ % blocks_, kBlock, all_.count); }

  float logit_of(double distance, int64_t klass) const {
    return -s_.scale * distance + (s_.prior ? s_.prior[klass] : 0);
  }

  void prefetch(int64_t klass) const {
    const int64_t count = std::min<int64_t>(width_, 1024);
    for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(s_.prototypes[klass] + i);
  }

  void measure(Sample& sample, int64_t klass) {
    double distance;
    kernels_.measure(s_.metric, &sample.x, 1, s_.prototypes[klass], width_, &distance);
    const float logit = logit_of(distance, klass);
    ranking_.add(sample.index, 0, {klass, 1}, &logit);
    ++sample.measured;
  }

  void rank_listed() {
    one_lane_.for_each(samples_.size(), s_.slots.count * width_ / 16, [&](int64_t i) {
      const int64_t* listed = (*s_.slots.candidates)[samples_[i].index];
      for (int64_t slot = 0; slot < s_.slots.count; ++slot) {
        if (slot + 1 < s_.slots.count && listed[slot + 1] >= 0) prefetch(listed[slot + 1]);
        if (listed[slot] >= 0 && s_.present[listed[slot]]) measure(samples_[i], listed[slot]);
      }
    });
  }

  void rank_in_stages() {
    for (int64_t done = 0; done < blocks_;) {
      int64_t count = blocks_ - done;
      if (const int64_t samples = scanned_.size()) {
        const int64_t wanted = done ? (kGrowth - 1) * done : ceil_div(kFirstStagePerK * k_, kBlock);
        count = std::min({count, wanted, kMostScanned / (kBlock * samples)});
      }
      if (const int64_t samples = dense_.size()) {
        count = std::min(count, kMostDense / (kBlock * samples));
        measure_stage({done, count});
      }
      if (!scanned_.empty()) {
        scan_stage({done, count});
        stop_futile_scans(count * kBlock);
      }
      done += count;
    }
  }

  void measure_stage(Range visits) {
    const int64_t samples = dense_.size(), stride = visits.count * kBlock;
    const View<float> logits{logits_.reserve(samples * stride), samples, stride, stride};
    team_.run(visits.count, [&](int64_t visit, int) {
      for (int64_t tile = 0; tile * kMeasuredTogether < samples; ++tile) {
        const Range some = piece(tile, kMeasuredTogether, samples);
        measure_block(some, block(visits.first + visit), logits[0] + visit * kBlock, stride);
      }
    });
    one_lane_.for_each(samples, stride / 4, [&](int64_t i) {
      Sample& sample = *dense_[i];
      for (int64_t visit = 0; visit < visits.count; ++visit) {
        const Range classes = block(visits.first + visit);
        const float* run = logits[i] + visit * kBlock;
        ranking_.add(sample.index, 0, classes, run);
        sample.measured += classes.count;
        if (sample.finite) continue;
        sample.spoilt |= std::any_of(run, run + classes.count, [](float v) { return v != v; });
      }
    });
    std::erase_if(dense_, [](const Sample* sample) { return sample->spoilt; });
  }

  void measure_block(Range some, Range classes, float* logits, int64_t stride) const {
    const double* x[kMeasuredTogether];
    for (int64_t i = 0; i < some.count; ++i) x[i] = dense_[some.first + i]->x;
    for (int64_t place = 0; place < classes.count; ++place) {
      const int64_t klass = classes.first + place;
      double distances[kMeasuredTogether];
      if (s_.present[klass]) {
        kernels_.measure(s_.metric, x, some.count, s_.prototypes[klass], width_, distances);
      }
      for (int64_t i = 0; i < some.count; ++i) {
        logits[(some.first + i) * stride + place] =
            s_.present[klass] ? logit_of(distances[i], klass) : -INFINITY;
      }
    }
  }

  void scan_stage(Range visits) {
    const std::vector<const RoundedSample*> rounded(scanned_.begin(), scanned_.end());
    for (Findings& own : findings_) own.contenders.resize(2 * scanned_.size());
    for (Sample* sample : scanned_) {
      for (const bool seen : {true, false}) {
        sample->floors[seen] = ranking_.floor(sample->index, 0, seen);
      }
    }
    team_.run(visits.count, [&](int64_t visit, int thread) {
      const Range classes = block(visits.first + visit);
      Findings& own = findings_[thread];
      const View<float> bounds{own.bounds.reserve(rounded.size() * kBlock), 0, 0, kBlock};
      bound_block(rounded, classes, bounds);
      for (size_t i = 0; i < rounded.size(); ++i) {
        find_contenders(*scanned_[i], classes, bounds[i], &own.contenders[2 * i]);
      }
    });
    team_.run(scanned_.size(), [&](int64_t i, int) {
      const int64_t before = scanned_[i]->measured;
      for (const bool seen : {true, false}) settle(i, seen);
      scanned_[i]->latest = scanned_[i]->measured - before;
    });
  }

  void bound_block(std::span<const RoundedSample* const> samples, Range classes,
                   View<float> bounds) const {
    double priors[kBlock];
    for (int64_t place = 0; place < classes.count; ++place) {
      const int64_t klass = classes.first + place;
      priors[place] = !s_.present[klass] ? -INFINITY : s_.prior ? s_.prior[klass] : 0;
    }
    const int64_t columns = kernels_.columns;
    for (int64_t place = 0; place < classes.count; place += columns, bounds.data += columns) {
      const int64_t panel = (classes.first + place) / columns;
      const bool packed = panel < s_.panels.rows;
      if (packed && *std::max_element(priors + place, priors + place + columns) != -INFINITY) {
        const bool last = place + columns >= classes.count || panel + 1 == s_.panels.rows;
        kernels_.bound(samples.data(), samples.size(), s_.panels[panel], rounding_->depth(),
                       priors + place, last ? nullptr : s_.panels[panel + 1], bounds);
        continue;
      }
      for (size_t i = 0; i < samples.size(); ++i) {
        std::fill_n(bounds[i], columns, packed ? -INFINITY : INFINITY);
      }
    }
  }

  void find_contenders(const Sample& sample, Range classes, const float* bounds,
                       std::vector<Contender>* sides) const {
    const uint8_t* seen = s_.seen + classes.first;
    for (int64_t i = 0; i < classes.count; ++i) {
      i += row_kernels_.find_contender(bounds + i, seen + i, classes.count - i, sample.floors[true],
                                       sample.floors[false]);
      if (i == classes.count || !s_.present[classes.first + i]) continue;
      const float bound = std::isnan(bounds[i]) ? INFINITY : bounds[i];
      sides[!!seen[i]].push_back({bound, classes.first + i});
    }
  }

  // Measures the likeliest first, so that the floor soon rises above the bounds of the rest.
  void settle(int64_t place, bool seen) {
    Sample& sample = *scanned_[place];
    std::vector<Contender>& all = findings_[0].contenders[2 * place + seen];
    for (Findings& other : std::span(findings_).subspan(1)) {
      std::vector<Contender>& more = other.contenders[2 * place + seen];
      all.insert(all.end(), more.begin(), more.end());
      more.clear();
    }
    const auto floor = [&] { return ranking_.floor(sample.index, 0, seen); };
    const auto measure_in_order = [&](std::span<const Contender> sorted) {
      for (size_t i = 0; i < sorted.size() && sorted[i].bound >= floor(); ++i) {
        if (i + 1 < sorted.size()) prefetch(sorted[i + 1].klass);
        measure(sample, sorted[i].klass);
      }
    };
    // After the first k, few are left to sort.
    const auto rest = all.begin() + std::min<int64_t>(k_, all.size());
    std::partial_sort(all.begin(), rest, all.end());
    measure_in_order({all.begin(), rest});
    const auto end = std::remove_if(rest, all.end(), [least = floor()](const Contender& contender) {
      return contender.bound < least;
    });
    std::sort(rest, end);
    measure_in_order({rest, end});
    all.clear();
  }

  // Samples with too many contenders go on without a scan, if they are enough to share the cost of
  // reading the whole table.
  void stop_futile_scans(int64_t classes) {
    const int64_t usual = classes / kFetchCost + kUsualPerK * k_ + kernels_.columns;
    const auto futile = [&](const Sample* sample) { return sample->latest > usual; };
    int64_t fetched = 0;
    for (const Sample* sample : scanned_) fetched += futile(sample) ? sample->latest : 0;
    if (2 * fetched < classes && dense_.empty()) return;
    std::copy_if(scanned_.begin(), scanned_.end(), std::back_inserter(dense_), futile);
    std::erase_if(scanned_, futile);
  }

  const PrototypeSearch& s_;
  const PrototypeKernels& kernels_;
  const Kernels& row_kernels_;
  Team& team_;
  const Slots all_;
  const Lanes one_lane_;
  RunningRanking ranking_;  // one thread at a time works on a sample
  const int64_t k_, width_, blocks_, step_;
  std::optional<Rounding> rounding_;
  std::vector<Findings> findings_;
  // The present group of samples.
  std::vector<Sample> samples_;
  std::vector<Sample*> scanned_, dense_;
  Buffer<double> numbers_;
  Buffer<Word> words_;
  Buffer<float> logits_;
};

}  // namespace

int64_t rank_prototypes(const PrototypeSearch& search, const PrototypeKernels& kernels,
                        const Ranking& out, Team& team) {
  return PrototypeRanker(search, kernels, out, team).run();
}

}  // namespace pyzsl::cpu
