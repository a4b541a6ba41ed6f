#include "cpu/search.h"

#include <atomic>
#include <cfloat>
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

// One thread's trials. The live ones come first in `trials`, and the rest are free.
struct alignas(64) Pool {
  Buffer<char> memory;
  Buffer<float> scratch;
  std::vector<Trial*> trials;
  std::vector<Pair> pairs;
};

class Searcher {
 public:
  Searcher(const Search& search, const Panels& panels, const Ranking& out, Team& team)
      : s_(search),
        panels_(panels),
        kernels_(panels.kernels()),
        team_(team),
        all_{search.x.rows, search.class_hidden.rows},
        one_lane_(Slots{all_.samples, 0}, team),
        ranking_(kernels_for(Dtype::float32), all_, search.seen, one_lane_, out),
        limits_(2 * all_.samples),
        // An odd number of cache lines spreads the rows over the cache's sets.
        trial_bytes_(sizeof(Trial) * (1 + round_up(ceil_div(panels.depth(), 16), 2))),
        capacity_(
            round_up(std::clamp(kPoolBytes / trial_bytes_, kLeastPool, kMostPool), kernels_.rows)),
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
  // Rounded up, since a farther class may get the same logit and win by its lower index.
  void tighten(int64_t sample, bool seen) {
    const float floor = ranking_.floor(sample, 0, seen);
    const float limit = (FLT_MIN - floor) / s_.scale * (1 + 4 * FLT_EPSILON);
    limits_[2 * sample + seen].store(limit, std::memory_order_relaxed);
  }

  void visit(const Slots& slots) {
    const Wave whole{{0, slots.samples}, {0, slots.count}};
    if (whole.size() == 0) return;
    const int64_t work = (s_.class_hidden.columns + 1) * (s_.x.columns + 1);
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
    const int64_t count = std::min<int64_t>(s_.class_hidden.columns, 256);
    for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(s_.class_hidden.at(klass, i).data);
  }

  void try_pairs(Pool& pool, bool listed) {
    const int64_t hidden = s_.class_hidden.columns, batch = kBatchStrips * kernels_.rows;
    if (pool.trials.empty()) {
      char* memory = pool.memory.reserve((capacity_ + batch) * trial_bytes_);
      for (int64_t i = 0; i < capacity_ + batch; ++i) {
        pool.trials.push_back(new (memory + i * trial_bytes_) Trial);
      }
      pool.scratch.reserve(round_up(hidden, 64));
    }
    Trial** trials = pool.trials.data();
    int live = 0, fresh = 0;
    const auto start_fresh = [&] {
      live += advance(trials + live, fresh, 0);
      fresh = 0;
    };
    for (const Pair& pair : pool.pairs) {
      if (s_.present && !s_.present[pair.klass]) continue;
      if (!tried_.empty() && tried_[pair.klass * all_.samples + pair.sample]) continue;
      if (listed && &pair != &pool.pairs.back()) prefetch((&pair)[1].klass);
      Trial& trial = *trials[live + fresh];
      trial.x = s_.x[pair.sample];
      trial.sample = pair.sample;
      trial.klass = pair.klass;
      trial.distance = 0;
      trial.limit =
          limits_[2 * pair.sample + !!s_.seen[pair.klass]].load(std::memory_order_relaxed);
      kernels_.encode(s_.sample_hidden[pair.sample], s_.class_hidden.at(pair.klass, 0), hidden,
                      s_.negative_slope, pool.scratch.data(), trial);
      if (++fresh == batch) start_fresh();
      if (live >= capacity_) finish(trials, std::exchange(live, 0));
    }
    start_fresh();
    finish(trials, live);
  }

  int advance(Trial** trials, int count, int64_t panel) const {
    if (panel >= panels_.count()) return count;
    return kernels_.advance(trials, count, panels_.at(s_.packed, panel), s_.activation);
  }

  // Takes trials that have passed the first panel through the others.
  void finish(Trial** trials, int live) {
    for (int64_t panel = 1; panel < panels_.count() && live; ++panel) {
      live = advance(trials, live, panel);
    }
    if (!live) return;
    const std::lock_guard lock(mutex_);
    for (const Trial* trial : std::span(trials, live)) {
      const float logit = -s_.scale * trial->distance;
      ranking_.add(trial->sample, 0, {trial->klass, 1}, &logit);
      tighten(trial->sample, s_.seen[trial->klass]);
    }
  }

  const Search& s_;
  const Panels& panels_;
  const SearchKernels& kernels_;
  Team& team_;
  const Slots all_;
  const Lanes one_lane_;
  RunningRanking ranking_;  // under mutex_
  std::mutex mutex_;
  std::vector<std::atomic<float>> limits_;
  std::vector<bool> tried_;  // [C, B]
  const int64_t trial_bytes_, capacity_;
  std::vector<Pool> pools_;
};

}  // namespace

void search(const Search& search, const Panels& panels, const Ranking& out, Team& team) {
  Searcher(search, panels, out, team).run();
}

}  // namespace pyzsl::cpu
