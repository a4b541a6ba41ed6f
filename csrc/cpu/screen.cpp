#include "cpu/screen.h"

#include <bit>
#include <numeric>

namespace pyzsl::cpu {
namespace {

// The classes that stand for all when a sample's outputs are put in order. Ordering costs as much
// as twice that many, so it takes a large catalogue, and a head that each thread can afford to
// copy.
constexpr int64_t kProbes = 32, kLeastOrdered = 2048, kMostOrderedBytes = 1 << 25;
// A head is fetched from beyond the L2 cache for one more strip of trials with each such part.
constexpr int64_t kBytesPerStrip = 1 << 20, kMostStrips = 8, kMostWaiting = 1024;
// Class terms are fetched so many batches ahead.
constexpr int64_t kLookAhead = 3;
// If over half of a stretch of classes pass the screen, the next goes round it. Each time that
// this happens again at once, more do.
constexpr int64_t kStretch = 2 * Body::kMostPairs, kBypassGrowth = 4, kLongestBypass = 64;
// Multiply-adds in a task, if none is pruned, and the tasks that keep a thread busy to the end.
constexpr int64_t kMostScreenWork = int64_t{1} << 34, kTasksPerThread = 4;

int64_t bytes_of(const Layer& layer) { return layer.layout().size() * sizeof(Word); }

bool is_ordered(const Search& search, const Layer& head) {
  return search.class_terms.rows >= kLeastOrdered && bytes_of(head) <= kMostOrderedBytes;
}

// One thread's screen. Trials wait before each panel until there are enough to fill its strips.
class Screener {
 public:
  Screener(const Search& search, const Network& network, const Screen& screen, Leaders& leaders)
      : s_(search),
        screen_(screen),
        head_(*screen.network.head()),
        kernels_(screen.network.kernels()),
        leaders_(leaders),
        scorer_(search, network, leaders, kStretch),
        slope_(network.leaky_sum()),
        rounding_(sum_rounding(head_.outputs())),
        batch_(kernels_.rows * std::min(1 + bytes_of(head_) / kBytesPerStrip, kMostStrips)),
        room_(std::max(kProbes, std::min(batch_ * head_.panels(), kMostWaiting))),
        trials_(room_, head_.depth()),
        free_(trials_.data(), trials_.data() + room_),
        waiting_(2 * batch_ * head_.panels()),
        counts_(head_.panels()),
        zeros_(head_.inputs()) {
    scratch_.reserve(round_up(head_.inputs(), 64));
    if (!slope_) {
      const bool own = screen.error_per_step.size() > 1;
      body_.emplace(own ? screen.network : network, s_.sample_terms, s_.class_terms);
    }
    for (int64_t panel = 0; panel < head_.panels(); ++panel) panels_.push_back(head_.panel(panel));
  }

  void run(int64_t sample, Range classes) {
    if (sample != sample_) turn_to(sample);
    const int64_t end = classes.first + classes.count;
    fetched_ = wanted_ = reinterpret_cast<const char*>(s_.class_terms[classes.first]);
    for (int64_t first = classes.first; first < end; first += kStretch) {
      list(first, std::min(first + kStretch, end));
      if (bypass_left_ > 0) {
        --bypass_left_;
        scorer_.score(pairs_);
        continue;
      }
      if (!x_) order_outputs();
      passes_ = 0;
      for (size_t at = 0; at < pairs_.size(); at += Body::kMostPairs) {
        admit(
            std::span(pairs_).subspan(at, std::min<size_t>(Body::kMostPairs, pairs_.size() - at)));
      }
      const bool fails = 2 * passes_ > std::ssize(pairs_);
      bypass_ = fails ? std::clamp<int64_t>(bypass_ * kBypassGrowth, 1, kLongestBypass) : 0;
      bypass_left_ = bypass_;
    }
    drain();
    score_passed();
  }

 private:
  void turn_to(int64_t sample) {
    sample_ = sample;
    x_ = nullptr;
    tried_ = rising_first(s_, sample);
    tried_.push_back(s_.class_terms.rows);  // which no class reaches
  }

  void order_outputs() {
    x_ = s_.x[sample_];
    if (!is_ordered(s_, head_)) return;
    const std::vector<int64_t> order = by_falling_error();
    ordered_x_.clear();
    for (const int64_t output : order) ordered_x_.push_back(x_[output]);
    x_ = ordered_x_.data();
    const Panels& layout = head_.layout();
    layout.reorder(head_.packed(), order, ordered_head_.reserve(layout.size()));
    for (int64_t i = 0; i < layout.count(); ++i) panels_[i] = layout.at(ordered_head_.data(), i);
  }

  // The outputs, by the sample's squared distance from the probes in each.
  std::vector<int64_t> by_falling_error() {
    const int64_t outputs = head_.outputs(), width = head_.panels() * kernels_.columns;
    constexpr int64_t kPrime = 2654435761;  // a stride that matches no period of a catalogue
    Pair pairs[kProbes];
    for (int64_t i = 0; i < kProbes; ++i) pairs[i] = {sample_, 0, i * kPrime % s_.class_terms.rows};
    const auto rows = body_ ? body_->run(pairs) : std::span<const float* const>{};
    for (int64_t i = 0; i < kProbes; ++i) encode(pairs[i], body_ ? rows[i] : nullptr, *free_[i]);
    const View<float> generated{probes_.reserve(kProbes * width), kProbes, width, width};
    for (int64_t panel = 0; panel < head_.panels(); ++panel) {
      kernels_.project(free_.data(), kProbes, head_.panel(panel), generated);
    }
    std::vector<float> errors(outputs);
    for (int64_t i = 0; i < kProbes; ++i) {
      float* row = generated[i];
      kernels_.activate(row, outputs, screen_.network.activation(), 0, row);
      for (int64_t j = 0; j < outputs; ++j) errors[j] += (row[j] - x_[j]) * (row[j] - x_[j]);
    }
    std::vector<int64_t> order(outputs);
    std::iota(order.begin(), order.end(), 0);
    // By their bits, which have an order even if they are NaN.
    std::ranges::sort(order, std::greater(),
                      [&](int64_t output) { return std::bit_cast<uint32_t>(errors[output]); });
    return order;
  }

  void list(int64_t first, int64_t end) {
    pairs_.clear();
    auto tried = std::ranges::lower_bound(tried_, first);
    for (int64_t klass = first; klass < end; ++klass) {
      while (*tried < klass) ++tried;
      if (*tried != klass && leaders_.is_eligible(klass)) pairs_.push_back({sample_, 0, klass});
    }
  }

  // From the body's `row`, if there is a body.
  void encode(const Pair& pair, const float* row, Trial& trial) {
    trial = {.x = x_, .sample = sample_, .klass = pair.klass, .limit = 0};
    if (row) {
      kernels_.encode(row, zeros_.data(), head_.inputs(), 1, scratch_.data(), trial);
      return;
    }
    trial.step = step_;
    kernels_.encode(s_.sample_terms[sample_], s_.class_terms[pair.klass], head_.inputs(), *slope_,
                    scratch_.data(), trial);
    // Only a change is stored, so that a row need not wait for the one before.
    if (trial.step != step_) step_ = trial.step * kHeadroom;
  }

  void admit(std::span<const Pair> pairs) {
    const auto rows = body_ ? body_->run(pairs) : std::span<const float* const>{};
    const Radii radii(s_, leaders_, sample_);
    const std::span<const float> per_step = screen_.error_per_step;
    for (size_t i = 0; i < pairs.size(); ++i) {
      if (free_.empty()) drain();
      const Pair& pair = pairs[i];
      Trial& trial = *free_.back();
      free_.pop_back();
      encode(pair, body_ ? rows[i] : nullptr, trial);
      float reach = radii.of(pair.klass) + screen_.error + per_step.back() * trial.step;
      for (size_t layer = 0; layer + 1 < per_step.size(); ++layer) {
        reach += per_step[layer] * body_->step(layer, i);
      }
      trial.limit = reach * reach * rounding_;
      waiting_[counts_[0]++] = &trial;
      if (counts_[0] < batch_) continue;
      look_ahead(pair.klass);
      for (size_t panel = 0; panel < panels_.size() && counts_[panel] >= batch_; ++panel) {
        advance(panel);
      }
    }
  }

  // Each sample reads all class terms, which the products are to fetch as they go.
  void look_ahead(int64_t klass) {
    if (body_) return;
    const int64_t last = std::min(klass + kLookAhead * batch_, s_.class_terms.rows - 1);
    fetched_ = std::max(fetched_, reinterpret_cast<const char*>(s_.class_terms[klass]));
    wanted_ = reinterpret_cast<const char*>(s_.class_terms[last]);
  }

  // Takes a batch through a panel, or all that wait if they are fewer.
  void advance(size_t index) {
    const int count = std::min(counts_[index], batch_);
    Trial** trials = &waiting_[2 * batch_ * index + (counts_[index] -= count)];
    Panel& panel = panels_[index];
    const int words = std::max(1, count / kernels_.rows * panel.depth);
    panel.fetch = fetched_;
    panel.fetch_stride =
        std::clamp<int64_t>((wanted_ - fetched_) / (2 * words), 0, std::max(64, 8 * kernels_.rows));
    fetched_ += words * panel.fetch_stride;
    const int kept =
        kernels_.advance(trials, count, panel, screen_.network.activation(), Metric::sqeuclidean);
    if (index + 1 < panels_.size()) {
      std::copy_n(trials, kept, &waiting_[2 * batch_ * (index + 1) + counts_[index + 1]]);
      counts_[index + 1] += kept;
      free_.insert(free_.end(), trials + kept, trials + count);
      return;
    }
    for (int i = 0; i < kept; ++i) passed_.push_back({sample_, 0, trials[i]->klass});
    free_.insert(free_.end(), trials, trials + count);
    passes_ += kept;
    if (std::ssize(passed_) >= batch_) score_passed();
  }

  void drain() {
    for (size_t first = 0; first < panels_.size(); ++first) {
      for (size_t panel = first; panel < panels_.size() && counts_[panel]; ++panel) {
        if (panel > first && counts_[panel] < batch_) break;
        advance(panel);
      }
    }
  }

  void score_passed() {
    scorer_.score(passed_);
    passed_.clear();
  }

  // The step that is tried on a row leaves room for one this much longer than the last to need one.
  static constexpr float kHeadroom = 1.25f;

  const Search& s_;
  const Screen& screen_;
  const Layer& head_;
  const SearchKernels& kernels_;
  Leaders& leaders_;
  Scorer scorer_;
  const std::optional<float> slope_;
  const float rounding_;
  const int64_t batch_, room_;
  Trials trials_;
  std::vector<Trial*> free_, waiting_;  // under two batches wait for each panel
  std::vector<int64_t> counts_;
  std::optional<Body> body_;
  std::vector<float> zeros_;
  Buffer<float> scratch_, probes_;
  std::vector<Pair> pairs_, passed_;
  int64_t passes_ = 0, bypass_ = 0, bypass_left_ = 0;
  float step_ = 0;
  const char *fetched_ = nullptr, *wanted_ = nullptr;

  // For the sample at hand.
  int64_t sample_ = -1;
  const float* x_ = nullptr;  // until its outputs are in order
  std::vector<Panel> panels_;
  std::vector<int64_t> tried_;  // rising
  std::vector<float> ordered_x_;
  Buffer<Word> ordered_head_;
};

}  // namespace

void screened_search(const Search& s, const Network& network, const Screen& screen,
                     const Ranking& out, Team& team) {
  const int64_t classes = s.class_terms.rows;
  const bool saves = screen.sieve || &screen.network != &network || is_ordered(s, *network.head());
  if (!saves || s.x.rows * classes * network.outputs() == 0) return search(s, network, out, team);

  Leaders leaders(s, out, team);
  score_slots(s, network, s.first, {}, leaders, team);
  std::vector<int64_t> left(s.x.rows);
  std::iota(left.begin(), left.end(), 0);
  if (screen.sieve) left = sift(s, network, *screen.sieve, leaders, team);
  const int64_t samples = std::ssize(left);
  if (samples == 0) return leaders.finish();

  const int64_t shared = team.size() > 1 ? ceil_div(kTasksPerThread * team.size(), samples) : 1;
  const int64_t most = std::max(kStretch, kMostScreenWork / network.work());
  const int64_t size = ceil_div(
      classes, std::max(ceil_div(classes, most), std::min(shared, ceil_div(classes, kStretch))));
  const int64_t parts = ceil_div(classes, size);
  std::vector<std::optional<Screener>> screeners(team.size());
  team.run(samples * parts, [&](int64_t task, int thread) {
    if (!screeners[thread]) screeners[thread].emplace(s, network, screen, leaders);
    screeners[thread]->run(left[task / parts], piece(task % parts, size, classes));
  });
  leaders.finish();
}

}  // namespace pyzsl::cpu
