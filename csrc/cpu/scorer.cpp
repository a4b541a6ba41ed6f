#include "cpu/scorer.h"

#include <utility>

#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

// The trials that go through the later panels together fill half an L2 cache. Where rows are long
// there are more, so that fetching a panel stays a small part of using it.
constexpr int64_t kPoolBytes = 1 << 18, kLeastPool = 192, kMostPool = 1024;
// Trials that are encoded and given the first panel together, while they are in the L1 cache.
constexpr int64_t kBatchStrips = 2;
// Multiply-adds in a task, if none is pruned.
constexpr int64_t kMostTaskWork = 1 << 27;

int64_t depth_of(const Network& network) { return network.head() ? network.head()->depth() : 0; }

}  // namespace

Leaders::Leaders(const Search& search, const Ranking& out, Team& team)
    : s_(search),
      all_{search.x.rows, search.class_terms.rows},
      one_lane_(Slots{all_.samples, 0}, team),
      ranking_(kernels_for(Dtype::float32), all_, search.seen, one_lane_, out),
      floors_(2 * all_.samples),
      inverse_scale_(1.0 / search.scale) {
  for (int64_t sample = 0; sample < all_.samples; ++sample) {
    for (const bool seen : {true, false}) {
      if (s_.floor.data) ranking_.raise_floor(sample, seen, s_.floor[!seen][sample]);
      tighten(sample, seen);
    }
  }
}

void Leaders::tighten(int64_t sample, bool seen) {
  floors_[2 * sample + seen].store(ranking_.floor(sample, 0, seen), std::memory_order_relaxed);
}

void Leaders::offer(std::span<Trial* const> trials) {
  const std::lock_guard lock(mutex_);
  for (const Trial* trial : trials) {
    float distance = trial->distance;
    if (s_.metric == Metric::cosine) distance /= std::max(std::sqrt(trial->length), kLeastLength);
    if (distance > trial->limit) continue;
    const float logit = -s_.scale * distance + prior(trial->klass);
    ranking_.add(trial->sample, 0, {trial->klass, 1}, &logit);
    tighten(trial->sample, s_.seen[trial->klass]);
  }
}

std::vector<int64_t> rising_first(const Search& search, int64_t sample) {
  std::vector<int64_t> classes(search.first.count);
  for (size_t i = 0; i < classes.size(); ++i) classes[i] = search.first.class_at(sample, i);
  std::ranges::sort(classes);
  return classes;
}

int64_t Scorer::capacity(const Network& network) {
  const int64_t fitting = kPoolBytes / Trials::bytes_each(depth_of(network));
  return round_up(std::clamp(fitting, kLeastPool, kMostPool), network.kernels().rows);
}

Scorer::Scorer(const Search& search, const Network& network, Leaders& leaders, int64_t most)
    : s_(search),
      network_(network),
      kernels_(network.kernels()),
      leaders_(leaders),
      slope_(network.leaky_sum()),
      panels_(network.head() ? network.head()->panels() : 0),
      capacity_(std::min(most, capacity(network))),
      trials_(capacity_ + std::min(most, kBatchStrips * kernels_.rows), depth_of(network)) {
  scratch_.reserve(round_up(network.hidden(), 64));
  if (!slope_) body_.emplace(network, s_.sample_terms, s_.class_terms, most);
}

void Scorer::score(std::span<const Pair> pairs) {
  const int64_t hidden = network_.hidden(), batch = kBatchStrips * kernels_.rows;
  Trial** trials = trials_.data();
  int live = 0, fresh = 0;
  const auto start_fresh = [&] {
    live += advance(trials + live, fresh, 0);
    fresh = 0;
  };
  std::span<const float* const> rows;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Pair& pair = pairs[i];
    Trial& trial = *trials[live + fresh];
    trial = {.x = s_.x[pair.sample],
             .sample = pair.sample,
             .klass = pair.klass,
             .limit = leaders_.limit(pair)};
    if (slope_) {
      if (i + 1 < pairs.size() && pairs[i + 1].klass != pair.klass) {
        prefetch(s_.class_terms, pairs[i + 1].klass);
      }
      kernels_.encode(s_.sample_terms[pair.sample], s_.class_terms[pair.klass], hidden, *slope_,
                      scratch_.data(), trial);
    } else {
      if (rows.empty()) {
        rows = body_->run(pairs.subspan(i, std::min<size_t>(body_->room(), pairs.size() - i)));
      }
      if (network_.head()) {
        body_->encode(rows.front(), hidden, trial);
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

int Scorer::advance(Trial** trials, int count, int64_t panel) const {
  if (panel >= panels_) return count;
  return kernels_.advance(trials, count, network_.head()->panel(panel), network_.activation(),
                          s_.metric);
}

// Takes trials that have passed the first panel through the others.
void Scorer::finish(Trial** trials, int live) {
  for (int64_t panel = 1; panel < panels_ && live; ++panel) live = advance(trials, live, panel);
  if (live) leaders_.offer(std::span(trials, live));
}

void score_slots(const Search& search, const Network& network, const Slots& slots,
                 const std::vector<bool>& tried, Leaders& leaders, Team& team) {
  const Wave whole{{0, slots.samples}, {0, slots.count}};
  if (whole.size() == 0) return;
  const int64_t work = network.work(), capacity = Scorer::capacity(network);
  const int64_t most = std::clamp(kMostTaskWork / work, capacity, 8 * capacity);
  const int64_t even = round_up(ceil_div(whole.size(), most), team.size());
  const int64_t size =
      round_up(std::max(ceil_div(whole.size(), even), std::min(kLeastTaskWork / work, most)),
               network.kernels().rows);
  struct Worker {
    std::optional<Scorer> scorer;
    std::vector<Pair> pairs;
  };
  std::vector<Worker> workers(team.size());
  team.run(ceil_div(whole.size(), size), [&](int64_t task, int thread) {
    auto& [scorer, pairs] = workers[thread];
    if (!scorer) {
      pairs.reserve(std::min(size, whole.size()));
      scorer.emplace(search, network, leaders, std::min(size, whole.size()));
    }
    whole.list(slots, piece(task, size, whole.size()), pairs);
    std::erase_if(pairs, [&](const Pair& pair) {
      return !leaders.is_eligible(pair.klass) ||
             (!tried.empty() && tried[pair.klass * slots.samples + pair.sample]);
    });
    scorer->score(pairs);
  });
}

}  // namespace pyzsl::cpu
