#include "cpu/search.h"

#include <atomic>
#include <cfloat>
#include <cmath>
#include <mutex>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/reduce.h"

namespace pyzsl::cpu {
namespace {

// The trials that go through the later panels together fill half an L2 cache. Where rows are long
// there are more, so that fetching a panel stays a small part of using it.
constexpr int64_t kPoolBytes = 1 << 18, kLeastPool = 192, kMostPool = 1024;
// Trials that are encoded and given the first panel together, while they are in the L1 cache.
constexpr int64_t kBatchStrips = 2;
// Multiply-adds in a task, if none is pruned.
constexpr int64_t kMostTaskWork = 1 << 27;

// One thread's memory. Its live trials come first, and the rest are free.
struct alignas(64) Pool {
  std::optional<Trials> trials;
  std::optional<Body> body;
  Buffer<float> scratch;
  std::vector<Pair> pairs;
};

class Searcher {
 public:
  Searcher(const Search& search, const Network& network, const Ranking& out, Team& team)
      : s_(search),
        network_(network),
        head_(network.head()),
        kernels_(network.kernels()),
        slope_(network.leaky_sum()),
        team_(team),
        all_{search.x.rows, search.class_terms.rows},
        one_lane_(Slots{all_.samples, 0}, team),
        ranking_(kernels_for(Dtype::float32), all_, search.seen, one_lane_, out),
        floors_(2 * all_.samples),
        inverse_scale_(1.0 / search.scale),
        depth_(head_ ? head_->depth() : 0),
        capacity_(
            round_up(std::clamp(kPoolBytes / Trials::bytes_each(depth_), kLeastPool, kMostPool),
                     kernels_.rows)),
        pools_(team.size()) {
    for (int64_t sample = 0; sample < all_.samples; ++sample) {
      for (const bool seen : {true, false}) {
        if (s_.floor.data) ranking_.raise_floor(sample, seen, s_.floor[!seen][sample]);
        tighten(sample, seen);
      }
    }
  }

  void run() {
    visit(s_.first);
    if (!s_.rest.candidates && s_.first.count) {
      tried_.resize(all_.samples * all_.count);
      for (int64_t sample = 0; sample < all_.samples; ++sample) {
        for (int64_t slot = 0; slot < s_.first.count; ++slot) {
          const int64_t klass = s_.first.class_at(sample, slot);
          if (klass >= 0) tried_[klass * all_.samples + sample] = true;
        }
      }
    }
    visit(s_.rest);
    ranking_.finish();
  }

 private:
  void tighten(int64_t sample, bool seen) {
    floors_[2 * sample + seen].store(ranking_.floor(sample, 0, seen), std::memory_order_relaxed);
  }

  float prior(int64_t klass) const { return s_.prior ? s_.prior[klass] : 0; }

  // Rounded up, since a farther class may get the same logit and win by its lower index.
  float limit(const Pair& pair) const {
    const double own = prior(pair.klass);
    const double floor =
        floors_[2 * pair.sample + !!s_.seen[pair.klass]].load(std::memory_order_relaxed);
    const double slack = FLT_MIN + 4 * FLT_EPSILON * (std::abs(own) + std::abs(floor));
    return (own - floor + slack) * inverse_scale_;
  }

  void visit(const Slots& slots) {
    const Wave whole{{0, slots.samples}, {0, slots.count}};
    if (whole.size() == 0) return;
    const int64_t work = network_.work();
    const int64_t most = std::clamp(kMostTaskWork / work, capacity_, 8 * capacity_);
    const int64_t even = round_up(ceil_div(whole.size(), most), team_.size());
    const int64_t size =
        round_up(std::max(ceil_div(whole.size(), even), std::min(kLeastTaskWork / work, most)),
                 kernels_.rows);
    team_.run(ceil_div(whole.size(), size), [&](int64_t task, int thread) {
      whole.list(slots, piece(task, size, whole.size()), pools_[thread].pairs);
      try_pairs(pools_[thread], slots.candidates.has_value());
    });
  }

  // Listed classes lie anywhere in memory, where the hardware cannot foresee them.
  void prefetch(int64_t klass) const {
    const int64_t count = std::min<int64_t>(s_.class_terms.columns, 256);
    for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(s_.class_terms[klass] + i);
  }

  bool is_passed_over(const Pair& pair) const {
    return (s_.present && !s_.present[pair.klass]) || prior(pair.klass) == -INFINITY ||
           (!tried_.empty() && tried_[pair.klass * all_.samples + pair.sample]);
  }

  void try_pairs(Pool& pool, bool listed) {
    const int64_t hidden = network_.hidden(), batch = kBatchStrips * kernels_.rows;
    if (!pool.trials) {
      pool.trials.emplace(capacity_ + batch, depth_);
      pool.scratch.reserve(round_up(hidden, 64));
      if (!slope_) pool.body.emplace(network_, s_.sample_terms, s_.class_terms);
    }
    Trial** trials = pool.trials->data();
    int live = 0, fresh = 0;
    const auto start_fresh = [&] {
      live += advance(trials + live, fresh, 0);
      fresh = 0;
    };
    std::erase_if(pool.pairs, [&](const Pair& pair) { return is_passed_over(pair); });
    const std::span<const Pair> pairs = pool.pairs;
    std::span<const float* const> rows;
    for (size_t i = 0; i < pairs.size(); ++i) {
      const Pair& pair = pairs[i];
      Trial& trial = *trials[live + fresh];
      trial = {
          .x = s_.x[pair.sample], .sample = pair.sample, .klass = pair.klass, .limit = limit(pair)};
      if (slope_) {
        if (listed && i + 1 < pairs.size()) prefetch(pairs[i + 1].klass);
        kernels_.encode(s_.sample_terms[pair.sample], s_.class_terms[pair.klass], hidden, *slope_,
                        pool.scratch.data(), trial);
      } else {
        if (rows.empty()) {
          rows = pool.body->run(
              pairs.subspan(i, std::min<size_t>(Body::kMostPairs, pairs.size() - i)));
        }
        if (head_) {
          pool.body->encode(rows.front(), hidden, trial);
        } else {
          kernels_.compare(rows.front(), hidden, s_.metric, trial);
        }
        rows = rows.subspan(1);
      }
      if (++fresh == batch) start_fresh();
      if (live >= capacity_) finish(trials, std::exchange(live, 0));
    }
    start_fresh();
    finish(trials, live);
  }

  int64_t panels() const { return head_ ? head_->panels() : 0; }

  int advance(Trial** trials, int count, int64_t panel) const {
    if (panel >= panels()) return count;
    return kernels_.advance(trials, count, head_->panel(panel), network_.activation(), s_.metric);
  }

  // Takes trials that have passed the first panel through the others.
  void finish(Trial** trials, int live) {
    for (int64_t panel = 1; panel < panels() && live; ++panel) live = advance(trials, live, panel);
    if (!live) return;
    const std::lock_guard lock(mutex_);
    for (const Trial* trial : std::span(trials, live)) {
      float distance = trial->distance;
      if (s_.metric == Metric::cosine) distance /= std::max(std::sqrt(trial->length), kLeastLength);
      if (distance > trial->limit) continue;
      const float logit = -s_.scale * distance + prior(trial->klass);
      ranking_.add(trial->sample, 0, {trial->klass, 1}, &logit);
      tighten(trial->sample, s_.seen[trial->klass]);
    }
  }

  const Search& s_;
  const Network& network_;
  const std::optional<Layer>& head_;
  const SearchKernels& kernels_;
  const std::optional<float> slope_;
  Team& team_;
  const Slots all_;
  const Lanes one_lane_;
  RunningRanking ranking_;  // under mutex_
  std::mutex mutex_;
  std::vector<std::atomic<float>> floors_;
  std::vector<bool> tried_;  // [C, B]
  const double inverse_scale_;
  const int64_t depth_, capacity_;
  std::vector<Pool> pools_;
};

}  // namespace

void search(const Search& search, const Network& network, const Ranking& out, Team& team) {
  Searcher(search, network, out, team).run();
}

}  // namespace pyzsl::cpu
