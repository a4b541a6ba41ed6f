#include "cpu/sieve.h"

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

class Sifter {
 public:
  Sifter(const Search& search, const Network& network, const Sieve& sieve, Leaders& leaders)
      : s_(search),
        network_(network),
        sieve_(sieve),
        leaders_(leaders),
        scorer_(search, network, leaders, kScored + kSieveBlock),
        slope_(*network.leaky_sum()),
        rounding_(sum_rounding(network.outputs())),
        zeros_(network.hidden()) {
    std::fill_n(terms_.reserve(network.hidden() * kSieveBlock), network.hidden() * kSieveBlock, 0);
  }

  // The share of the error that comes from these terms.
  float error_of(const float* terms) const {
    Trial origin{.x = zeros_.data(), .sample = 0, .klass = 0, .limit = 0};
    network_.kernels().compare(terms, network_.hidden(), Metric::sqeuclidean, origin);
    return sieve_.error_per_length * (std::sqrt(origin.distance) + kUnderflow);
  }

  // The block becomes up to kSieveBlock classes, `step` apart.
  void load(Range classes, int64_t step) {
    count_ = 0;
    for (int i = 0; i < classes.count; ++i) {
      const int64_t klass = classes.first + i * step;
      if (!leaders_.is_eligible(klass)) continue;
      eligible_[count_++] = {klass, i, sieve_.error + error_of(s_.class_terms[klass])};
    }
    if (count_ == 0) return;
    const int64_t hidden = network_.hidden(), stride = step * s_.class_terms.stride;
    transpose_({s_.class_terms[classes.first], classes.count, hidden, stride},
               {terms_.data(), hidden, classes.count, kSieveBlock});
  }

  int eligible() const { return count_; }

  // The block's classes that may reach the sample's lists. They last until the next call.
  std::span<const int64_t> sift(int64_t sample, float error) {
    if (count_ == 0) return {};
    float distances[kSieveBlock];
    network_.kernels().sift(s_.sample_terms[sample], terms_.data(), network_.hidden(), slope_,
                            sieve_.weights[sample], sieve_.offsets[sample], distances);
    const Radii radii(s_, leaders_, sample);
    size_t passing = 0;
    for (const Member& member : std::span(eligible_, count_)) {
      const float reach = radii.of(member.klass) + error + member.error;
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
  const Search& s_;
  const Network& network_;
  const Sieve& sieve_;
  Leaders& leaders_;
  Scorer scorer_;
  const float slope_, rounding_;
  const std::vector<float> zeros_;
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

struct Sifted {
  int64_t sample;
  float error;
  std::vector<int64_t> tried;
};

}  // namespace

std::vector<int64_t> sift(const Search& s, const Network& network, const Sieve& sieve,
                          Leaders& leaders, Team& team) {
  const int64_t classes = s.class_terms.rows;
  std::vector<std::optional<Sifter>> sifters(team.size());
  Sifter& prober = sifters[0].emplace(s, network, sieve, leaders);
  prober.load({0, std::min<int64_t>(kSieveBlock, classes)},
              classes / kSieveBlock + (classes < kSieveBlock));
  std::vector<Sifted> sifted;
  std::vector<int64_t> others;
  for (int64_t sample = 0; sample < s.x.rows; ++sample) {
    const float error = prober.error_of(s.sample_terms[sample]);
    if (kFewPass * std::ssize(prober.sift(sample, error)) > prober.eligible()) {
      others.push_back(sample);
    } else {
      sifted.push_back({sample, error, rising_first(s, sample)});
    }
  }

  const int64_t count = std::ssize(sifted);
  const int64_t parts = round_up(ceil_div(classes, kMostClasses), team.size());
  const int64_t size = round_up(ceil_div(classes, parts), kSieveBlock);
  team.run(ceil_div(count, kSiftedTogether) * parts, [&](int64_t task, int thread) {
    if (!sifters[thread]) sifters[thread].emplace(s, network, sieve, leaders);
    Sifter& sifter = *sifters[thread];
    const Range group = piece(task / parts, kSiftedTogether, count);
    const int64_t start = task % parts * size, end = std::min(start + size, classes);
    for (int64_t first = start; first < end; first += kSieveBlock) {
      sifter.load({first, std::min<int64_t>(kSieveBlock, end - first)}, 1);
      for (const Sifted& each : std::span(sifted).subspan(group.first, group.count)) {
        for (const int64_t klass : sifter.sift(each.sample, each.error)) {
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
