#include "cpu/sieve.h"

#include <numeric>

#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

// A group of samples visits a block of classes while their terms are in the cache.
constexpr int64_t kSiftedTogether = 32;
// The sieve pays for a sample if at most one in so many of a block of probes passes it.
constexpr int64_t kFewPass = 4;
// Pairs that are scored together, and the most classes in a task.
constexpr int64_t kScored = 96, kMostClasses = 1024;
// Beyond the root of any sum of squares that underflow.
constexpr float kUnderflow = 1e-16f;
// 16-bit integers leave room for a class this much longer than the longest probe.
constexpr float kLongerThanProbes = 1.5f;

float length_of(const float* row, int64_t count) {
  const auto square = [](double value) { return value * value; };
  return std::sqrt(std::transform_reduce(row, row + count, 0.0, std::plus(), square)) + kUnderflow;
}

// Of a sample's weights: a bound on their spectral norm, by Gershgorin, and the largest one.
std::pair<float, float> sizes_of(const float* weights, int64_t hidden) {
  double gram[kSieveDirections][kSieveDirections] = {}, square = 0;
  float largest = 0;
  for (int64_t h = 0; h < hidden; ++h, weights += kSieveDirections) {
    for (int i = 0; i < kSieveDirections; ++i) {
      largest = std::max(largest, std::abs(weights[i]));
      for (int j = 0; j < kSieveDirections; ++j) gram[i][j] += double{weights[i]} * weights[j];
    }
  }
  for (const auto& row : gram) {
    double sum = 0;
    for (const double product : row) sum += std::abs(product);
    if (std::isnan(sum) || sum > square) square = sum;
  }
  return {std::sqrt(square) + kUnderflow, largest};
}

// The classes that stand for all, as the arguments of `Sifter::load`.
std::pair<Range, int64_t> probes_of(int64_t classes) {
  return {{0, std::min<int64_t>(kSieveBlock, classes)},
          std::max<int64_t>(1, classes / kSieveBlock)};
}

// In 16-bit integers, all terms of a call share one step, at which a pair's fit kHiddenLength.
struct Steps {
  const SearchKernels* kernels;
  int64_t depth;
  float step = 0, longest_class = INFINITY;  // a longer class passes the sieve
};

Steps steps_for(const Search& s, const Network& network, const Leaders& leaders) {
  const int64_t hidden = network.hidden();
  const float slope = *network.leaky_sum();
  const std::string set = instruction_set();
  if (!has_int16(set) || hidden > kMostInt16Width || !(slope >= 0 && slope <= 0.99f)) {
    return {&kernels_for(Dtype::float32).search, hidden};
  }
  float of_samples = 0, of_classes = 0;
  for (int64_t i = 0; i < s.x.rows; ++i) {
    of_samples = std::max(of_samples, length_of(s.sample_terms[i], hidden));
  }
  const auto [probes, apart] = probes_of(s.class_terms.rows);
  for (int64_t klass = 0; klass < probes.count * apart; klass += apart) {
    if (!leaders.is_eligible(klass)) continue;
    of_classes = std::max(of_classes, kLongerThanProbes * length_of(s.class_terms[klass], hidden));
  }
  const SearchKernels& kernels = search_kernels_for(set, "int16");
  return {&kernels, Panels(kernels, 0, hidden).depth(), (of_samples + of_classes) / kHiddenLength,
          of_classes};
}

// A sample, as the kernel reads it.
struct Sifted {
  int64_t sample;
  float error, unit = 1;
  std::vector<float> terms = {}, weights = {};
  std::vector<int64_t> tried = {};
};

class Sifter {
 public:
  Sifter(const Search& search, const Network& network, const Sieve& sieve, const Steps& steps,
         Leaders& leaders)
      : s_(search),
        sieve_(sieve),
        steps_(steps),
        kernels_(*steps.kernels),
        leaders_(leaders),
        scorer_(search, network, leaders, kScored + kSieveBlock),
        hidden_(network.hidden()),
        slope_(*network.leaky_sum()),
        rounding_(sum_rounding(network.outputs())),
        zeros_(hidden_),
        rounded_(kSieveBlock, steps.depth) {
    std::fill_n(terms_.reserve(steps.depth * kSieveBlock), steps.depth * kSieveBlock, 0);
  }

  Sifted prepare(int64_t sample) {
    const float *terms = s_.sample_terms[sample], *weights = sieve_.weights[sample];
    Sifted out{sample, sieve_.error + sieve_.error_per_length * length_of(terms, hidden_)};
    if (!kernels_.integers) {
      out.terms.assign(terms, terms + hidden_);
      out.weights.assign(weights, weights + hidden_ * kSieveDirections);
      return out;
    }
    round(terms, steps_.step, 0);
    out.terms.resize(steps_.depth);
    transpose_rounded(1, out.terms.data(), 1);

    const auto [norm, largest] = sizes_of(weights, hidden_);
    const float weight_step = std::max(norm / kWeightLength, largest / kHiddenLength);
    std::vector<float> directions(kSieveDirections * hidden_);
    transpose_({weights, hidden_, kSieveDirections, kSieveDirections},
               {directions.data(), kSieveDirections, hidden_, hidden_});
    for (int d = 0; d < kSieveDirections; ++d)
      round(directions.data() + d * hidden_, weight_step, d);
    out.weights.resize(steps_.depth * kSieveDirections);
    transpose_rounded(kSieveDirections, out.weights.data(), kSieveDirections);
    out.unit = steps_.step * weight_step;
    // A hidden unit is rounded three times, and a weight once, each by half a step. The slope's
    // rounding moves the whole row by half a step too.
    const float half_steps = 0.52f * std::sqrt(hidden_);
    out.error += steps_.step * norm * (3 * half_steps + 1) +
                 out.unit * kHiddenLength * half_steps * std::sqrt(float{kSieveDirections});
    return out;
  }

  // The block becomes up to kSieveBlock classes, so far `apart`.
  void load(Range classes, int64_t apart) {
    count_ = 0;
    for (int i = 0; i < classes.count; ++i) {
      const int64_t klass = classes.first + i * apart;
      if (!leaders_.is_eligible(klass)) continue;
      const float* terms = s_.class_terms[klass];
      const float length =
          kUnderflow + (kernels_.integers ? round(terms, steps_.step, i) : measure(terms));
      eligible_[count_++] = {
          klass, i, length <= steps_.longest_class ? sieve_.error_per_length * length : INFINITY};
    }
    if (count_ == 0) return;
    if (kernels_.integers) return transpose_rounded(classes.count, terms_.data(), kSieveBlock);
    transpose_(
        {s_.class_terms[classes.first], classes.count, hidden_, apart * s_.class_terms.stride},
        {terms_.data(), hidden_, classes.count, kSieveBlock});
  }

  int eligible() const { return count_; }

  // The block's classes that may reach the sample's lists. They last until the next call.
  std::span<const int64_t> sift(const Sifted& own) {
    if (count_ == 0) return {};
    float distances[kSieveBlock];
    kernels_.sift(own.terms.data(), terms_.data(), steps_.depth, slope_, own.weights.data(),
                  own.unit, sieve_.offsets[own.sample], distances);
    const Radii radii(s_, leaders_, own.sample);
    size_t passing = 0;
    for (const Member& member : std::span(eligible_, count_)) {
      const float reach = radii.of(member.klass) + own.error + member.error;
      passing_[passing] = member.klass;
      passing += !(distances[member.place] > reach * reach * rounding_);
    }
    return {passing_, passing};
  }

  void queue(const Pair& pair) { passed_.push_back(pair); }

  void score(int64_t least) {
    if (std::ssize(passed_) < least) return;
    scorer_.score(passed_);
    passed_.clear();
  }

 private:
  // Both return the row's length.
  float measure(const float* row) const {
    Trial origin{.x = zeros_.data(), .sample = 0, .klass = 0, .limit = 0};
    kernels_.compare(row, hidden_, Metric::sqeuclidean, origin);
    return std::sqrt(origin.distance);
  }
  float round(const float* row, float step, int place) {
    Trial& trial = *rounded_.data()[place];
    trial.step = step;
    return kernels_.round(row, zeros_.data(), hidden_, 1, trial);
  }

  void transpose_rounded(int64_t count, float* out, int64_t stride) {
    const auto* words = reinterpret_cast<const float*>(rounded_.data()[0]->hidden());
    const int64_t depth = steps_.depth, apart = Trials::bytes_each(depth) / sizeof(Word);
    transpose_({words, count, depth, apart}, {out, depth, count, stride});
  }

  const Search& s_;
  const Sieve& sieve_;
  const Steps& steps_;
  const SearchKernels& kernels_;
  Leaders& leaders_;
  Scorer scorer_;
  const int64_t hidden_;
  const float slope_, rounding_;
  const std::vector<float> zeros_;
  Trials rounded_;
  const decltype(Kernels::transpose) transpose_ = kernels_for(Dtype::float32).transpose;
  std::vector<Pair> passed_;

  // The block.
  struct Member {
    int64_t klass;
    int place;
    float error;
  };
  Member eligible_[kSieveBlock];
  int count_ = 0;
  Buffer<float> terms_;
  int64_t passing_[kSieveBlock];
};

}  // namespace

std::vector<int64_t> sift(const Search& s, const Network& network, const Sieve& sieve,
                          Leaders& leaders, Team& team) {
  const int64_t classes = s.class_terms.rows;
  std::vector<std::optional<Sifter>> sifters(team.size());
  const Steps steps = steps_for(s, network, leaders);
  Sifter& prober = sifters[0].emplace(s, network, sieve, steps, leaders);
  const auto [probes, apart] = probes_of(classes);
  prober.load(probes, apart);
  std::vector<Sifted> sifted;
  std::vector<int64_t> others;
  for (int64_t sample = 0; sample < s.x.rows; ++sample) {
    Sifted own = prober.prepare(sample);
    if (kFewPass * std::ssize(prober.sift(own)) > prober.eligible()) {
      others.push_back(sample);
    } else {
      own.tried = rising_first(s, sample);
      sifted.push_back(std::move(own));
    }
  }

  const int64_t count = std::ssize(sifted);
  const int64_t parts = round_up(ceil_div(classes, kMostClasses), team.size());
  const int64_t size = round_up(ceil_div(classes, parts), kSieveBlock);
  team.run(ceil_div(count, kSiftedTogether) * parts, [&](int64_t task, int thread) {
    if (!sifters[thread]) sifters[thread].emplace(s, network, sieve, steps, leaders);
    Sifter& sifter = *sifters[thread];
    const Range group = piece(task / parts, kSiftedTogether, count);
    const int64_t start = task % parts * size, end = std::min(start + size, classes);
    for (int64_t first = start; first < end; first += kSieveBlock) {
      sifter.load({first, std::min<int64_t>(kSieveBlock, end - first)}, 1);
      for (const Sifted& each : std::span(sifted).subspan(group.first, group.count)) {
        for (const int64_t klass : sifter.sift(each)) {
          if (!std::ranges::binary_search(each.tried, klass)) sifter.queue({each.sample, 0, klass});
        }
        sifter.score(kScored);
      }
    }
    sifter.score(1);
  });
  return others;
}

}  // namespace pyzsl::cpu
