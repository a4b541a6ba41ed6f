#include "cpu/shortlist.h"

#include <cmath>
#include <numeric>

#include "common/top_k.h"
#include "cpu/dispatch.h"
#include "cpu/ridge.h"
#include "cpu/search.h"

namespace pyzsl::cpu {
namespace {

// The fewest classes of a side from which the estimates' error is judged.
constexpr int64_t kLeastFirst = 8;
// The classes of a side in the second round. Each later round takes twice as many.
constexpr int64_t kSecondRound = 12;
// Rounds of up to so many classes a side teach the estimates, so none of their classes is pruned.
constexpr int64_t kMostTeaching = 48;
// The first estimates settle a sample if they leave this many more spreads than the rule asks.
constexpr double kClearance = 0.5;
// A class passes the screen if int8 leaves it within this many spreads of what matters.
constexpr double kScreenSlack = 0.5;
// A label is a close call if it leads by less than this share of its logit.
constexpr double kCloseCall = 0x1p-8;
// A task has more samples where a pair is dear, since they share each pass over the weights, and
// fewer where it is cheap, so that their estimates stay in the L2 cache.
constexpr int64_t kWorkPerSample = 1 << 14, kLeastGroup = 4, kMostGroup = 16;
// The panels that all of a task's samples scan while they are in the L1 cache.
constexpr int64_t kScanBytes = 1 << 14;

// A side's list, best first, and padded with -inf.
using List = std::span<const float>;

// Over the places that both sides fill, as `decide` in pyzsl/ops/_gate.py.
BySide<double> log_sums(const BySide<List>& lists) {
  BySide<double> found;
  for (const bool seen : {true, false}) {
    const List own = lists[seen], other = lists[!seen];
    float sum = 1;
    for (size_t i = 1; i < own.size() && std::min(own[i], other[i]) > -INFINITY; ++i) {
      sum += std::exp(own[i] - own[0]);
    }
    found[seen] = double{own[0]} + std::log(sum);
  }
  return found;
}

// The logit that so many more classes of a side would need, to change the label.
BySide<double> logits_that_matter(const BySide<List>& lists, float margin, double classes) {
  const BySide<double> sums = log_sums(lists);
  const double lead = sums[true] - sums[false] - margin;
  const double gap = std::isnan(lead) ? 0 : std::abs(lead);
  BySide<double> needed;
  for (const bool seen : {true, false}) {
    // They would take the last places, and raise the side's sum by the factor exp(gap).
    const double last = lists[seen].back(),
                 more = sums[seen] + gap + std::log(-std::expm1(-gap) / classes);
    needed[seen] = more > last        ? more + std::log1p(std::exp(last - more))
                   : more > -INFINITY ? last + std::log1p(std::exp(more - last))
                                      : last;
    if ((lead > 0) == seen) needed[seen] = std::min<double>(needed[seen], lists[seen].front());
  }
  return needed;
}

// The cells' middles are scanned like classes, before the classes that are in no cell.
std::vector<const Segment*> scanned_by_all(const Shortlist& shortlist) {
  std::vector<const Segment*> segments = shortlist.segments;
  if (shortlist.roster) segments.insert(segments.begin(), &shortlist.roster->cells.middles);
  return segments;
}

// Takes some samples through every stage.
class Group {
 public:
  Group(const Shortlist& shortlist, const ShortlistCall& call, Range rows, const Answers& out,
        Team& team)
      : s_(shortlist),
        call_(call),
        queries_(*shortlist.queries),
        rows_(rows),
        out_(out),
        team_(team),
        classes_(shortlist.class_terms.rows),
        cells_(shortlist.roster ? shortlist.roster->cells.count() : 0),
        divided_(shortlist.roster ? std::ssize(shortlist.roster->seen) : 0),
        scanned_(scanned_by_all(shortlist)),
        encoded_(rows.count, scanned_.front()->depth()),
        adaptive_(call.deviations >= 0),
        length_(adaptive_ ? std::max(call.k, kLeastFirst) : call.k),
        best_(rows.count, length_),
        samples_(rows.count) {}

  void run() {
    prepare();
    estimate_all();
    score_first_round();
    for (int64_t most = kSecondRound; adaptive_ && score_later_round(most); most *= 2) {
    }
    if (adaptive_ && s_.fine) settle_close_calls();
    for (int64_t i = 0; i < rows_.count; ++i) answer(i);
  }

 private:
  struct Sample {
    Question question;
    std::optional<Likeliest> likeliest;
    std::optional<Probe> probe;   // in its place, if there are cells
    std::vector<Estimate> round;  // the classes that it tries next
    std::vector<Estimate> known;  // those that teach the estimates, with their true logits
    std::vector<float> query;     // before what they have taught
    std::vector<double> growths;  // see `ridge`: one for each that the estimates have learned from
    std::vector<int64_t> done;
    BySide<int64_t> tried = {};
    double shift = 0, spread = 0;  // the mean of logit - estimate, and its standard deviation
    double first_spread = NAN, latent_distance = 0;
    bool unresolved = false, settled = false;

    bool met_nan() const { return probe ? probe->met_nan() : likeliest->met_nan(); }
  };

  struct Lists {
    Lists(int64_t samples, int64_t length)
        : samples(samples), length(length), logits(2 * samples * length), classes(logits.size()) {}

    int64_t at(int64_t sample, bool seen) const { return (sample + !seen * samples) * length; }
    Ranking ranking() {
      return {{logits.data(), 2 * samples, length, length},
              {classes.data(), 2 * samples, length, length},
              {}};
    }

    int64_t samples, length;
    std::vector<float> logits;
    std::vector<int64_t> classes;
  };

  // Gives `x` the network's order, and forms the samples' terms.
  void prepare() {
    const int64_t width = call_.x.columns, count = rows_.count;
    const int64_t terms = s_.latent_weight.data ? s_.latent_weight.columns : 0;
    float* memory = inputs_.reserve(count * (width + terms));
    x_ = {memory, count, width, width};
    for (int64_t i = 0; i < count; ++i) {
      const float* given = call_.x[rows_.first + i];
      float* row = memory + i * width;
      for (int64_t d = 0; d < width; ++d) row[d] = given[s_.order ? s_.order[d] : d];
      if (queries_.metric() == Metric::cosine) make_unit({row, size_t(width)});
    }
    if (!s_.latent_weight.data) {
      const View<const float>& given = call_.sample_terms;
      terms_ = {given[rows_.first], count, given.columns, given.stride};
      return;
    }
    memory += count * width;
    terms_ = {memory, count, terms, terms};
    for (int64_t i = 0; i < count; ++i) {
      queries_.network().kernels().affine(call_.z[rows_.first + i], s_.latent_weight,
                                          s_.latent_bias, memory + i * terms);
    }
  }

  void estimate_all() {
    const int64_t columns = cells_ + classes_ - divided_, stride = round_up(columns + 64, 16);
    estimates_ = {memory_.reserve(rows_.count * stride), rows_.count, columns, stride};
    std::vector<Question> questions;
    for (int64_t i = 0; i < rows_.count; ++i) {
      const auto [centre, distance] = queries_.nearest_centre(call_.z[rows_.first + i]);
      samples_[i].question = {i, centre};
      samples_[i].latent_distance = distance;
      questions.push_back(samples_[i].question);
    }
    project(questions);
    estimate(questions);
    const int64_t least =
        adaptive_ ? length_ : std::max<int64_t>({call_.sizes[0], call_.sizes[1], 1});
    for (int64_t i = 0; i < rows_.count; ++i) {
      if (!s_.roster) {
        samples_[i].likeliest.emplace(std::span(estimates_[i], classes_), s_.seen, least);
        continue;
      }
      Probe& probe = samples_[i].probe.emplace(*s_.roster, s_.seen + divided_, query_of(i), least,
                                               call_.reach);
      if (adaptive_) continue;
      // No later round will tell which side matters, so each looks for its own best.
      probe.open_down_to({INFINITY, -INFINITY});
      probe.open_down_to({-INFINITY, INFINITY});
    }
  }

  // -distance is so many times x · prototype, less so many times its squared length.
  float of_product() const {
    return call_.scale * (queries_.metric() == Metric::sqeuclidean ? 2 : 1);
  }
  float of_length() const { return queries_.metric() == Metric::dot ? 0 : of_product() / 2; }

  Probe::Query query_of(int64_t i) {
    return {encoded_.data()[i], samples_[i].question.centre, of_length(),
            std::span(estimates_[i], estimates_.columns)};
  }

  void project(std::span<const Question> questions) {
    const int64_t count = std::ssize(questions), components = queries_.components();
    const int64_t width = round_up(components + 1, 64);
    std::vector<float> memory(count * width);
    const View<float> projected{memory.data(), count, components, width};
    queries_.project(questions, x_, terms_, s_.class_terms, projected);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t r = 0; r < components; ++r) projected[i][r] *= of_product();
      samples_[questions[i].sample].query.assign(projected[i], projected[i] + components);
    }
  }

  // Corrects the sample's `query` by the errors that it makes on the known classes.
  void learn(Sample& sample, std::span<float> query) const {
    std::vector<const float*> points;
    std::vector<double> errors;
    for (const Estimate& known : sample.known) {
      const float* row = points.emplace_back(s_.rows[known.klass]);
      const double length = row[query.size() + sample.question.centre];
      errors.push_back(known.logit - double{dot(query.data(), row, query.size())} +
                       of_length() * length - (s_.prior ? s_.prior[known.klass] : 0));
    }
    sample.growths = ridge(points, errors, query);
  }

  void estimate(std::span<const Question> questions) {
    const int64_t count = std::ssize(questions), components = queries_.components();
    const int64_t width = round_up(components + 1, 64);
    std::vector<float> memory(3 * width);
    float *learned = memory.data(), *zeros = learned + width, *scratch = zeros + width;
    const SearchKernels& kernels = scanned_.front()->kernels();
    const auto query = [&](int64_t i) -> Trial& { return *encoded_.data()[questions[i].sample]; };
    for (int64_t i = 0; i < count; ++i) {
      Sample& sample = samples_[questions[i].sample];
      std::ranges::copy(sample.query, learned);
      learn(sample, {learned, size_t(components)});
      kernels.encode(learned, zeros, components, 1, scratch, query(i));
    }

    int64_t start = 0;
    for (const Segment* segment : scanned_) {
      const int64_t step =
          round_up(ceil_div(kScanBytes, 4 * kernels.columns * (segment->depth() + 1)), 4);
      for (int64_t part = 0; part * step < segment->panels(); ++part) {
        const Range panels = piece(part, step, segment->panels());
        for (int64_t i = 0; i < count; ++i) {
          float* out = estimates_[questions[i].sample] + start + panels.first * kernels.columns;
          segment->scan(query(i), questions[i].centre, of_length(), panels, out);
        }
      }
      start += segment->classes();
    }
    for (const Question& question : questions) {
      float* own = estimates_[question.sample] + cells_;
      if (s_.offsets) kernels.combine(own, s_.offsets + divided_, classes_ - divided_, false, own);
    }
  }

  // Moves classes into the sample's round, and gives the likeliest of them, or -1.
  int64_t take(Sample& sample, bool seen, int64_t most, float floor) {
    const std::span<const Estimate> taken = sample.probe
                                                ? sample.probe->take(seen, most, floor)
                                                : sample.likeliest->take(seen, most, floor);
    sample.round.insert(sample.round.end(), taken.begin(), taken.end());
    sample.tried[seen] += taken.size();
    for (const Estimate& each : taken) sample.done.push_back(each.klass);
    return taken.empty() ? -1 : taken.front().klass;
  }

  // Ranks each sample's round. Its first `likely` classes go first, and set the limits.
  void score(const Network& network, Lists& out, int64_t likely, View<const float> floor) {
    int64_t slots = 0;
    for (const Sample& sample : samples_) slots = std::max(slots, std::ssize(sample.round));
    std::vector<int64_t> listed(rows_.count * slots + 1, -1);
    for (int64_t i = 0; i < rows_.count; ++i) {
      std::ranges::transform(samples_[i].round, &listed[i * slots], &Estimate::klass);
    }
    const auto part = [&](int64_t first, int64_t count) {
      return Slots{rows_.count, count,
                   View<const int64_t>{&listed[first], rows_.count, count, slots}};
    };
    likely = std::min(likely, slots);
    const Search search{.x = x_,
                        .sample_terms = terms_,
                        .class_terms = s_.class_terms,
                        .seen = s_.seen,
                        .scale = call_.scale,
                        .metric = queries_.metric(),
                        .prior = s_.prior,
                        .first = part(0, likely),
                        .rest = part(likely, slots - likely),
                        .floor = floor};
    cpu::search(search, network, out.ranking(), team_);
    for (int64_t i = 0; i < rows_.count; ++i) {
      samples_[i].unresolved |= std::isnan(out.logits[out.at(i, true)]);
    }
  }

  void score_first_round() {
    const int64_t likely = adaptive_ ? length_ : length_ + 2;
    for (Sample& sample : samples_) {
      sample.unresolved = sample.met_nan() || sample.latent_distance > call_.most_latent_distance;
      if (sample.unresolved) continue;
      for (const bool seen : {true, false}) {
        const int64_t most = adaptive_ ? likely : std::min(likely, call_.sizes[seen]);
        const int64_t first = take(sample, seen, most, -INFINITY);
        sample.unresolved |= s_.far && first >= 0 && s_.far[first];
      }
      if (adaptive_) continue;
      for (const bool seen : {true, false}) {
        take(sample, seen, call_.sizes[seen] - sample.tried[seen], -INFINITY);
      }
    }
    score(queries_.network(), best_, 2 * likely, {});
    for (int64_t i = 0; i < rows_.count; ++i) {
      Sample& sample = samples_[i];
      sample.unresolved |= sample.round.empty();
      if (adaptive_ && !sample.unresolved) judge_first_round(i);
    }
  }

  void judge_first_round(int64_t i) {
    Sample& sample = samples_[i];
    sample.known = listed(best_, i, kMostTeaching);
    judge(i);
    sample.first_spread = sample.spread;
    sample.unresolved |= sample.spread > double{call_.most_spread} * call_.scale;
    const BySide<double> needed = logits_that_matter(lists(i), call_.margin, 1);
    const double reach = sample.shift + (call_.deviations + kClearance) * sample.spread;
    sample.settled = true;
    for (const bool seen : {true, false}) {
      if (sample.tried[seen] < length_) continue;
      const Estimate& last = seen ? sample.round[length_ - 1] : sample.round.back();
      sample.settled &= last.logit + reach < needed[seen];
    }
    if (sample.settled && sample.probe) {
      sample.settled =
          !sample.probe->promises({float(needed[0] - reach), float(needed[1] - reach)});
    }
  }

  // Up to `most` of each side, which reach its floor.
  static std::vector<Estimate> listed(const Lists& lists, int64_t i, int64_t most,
                                      BySide<float> floors = {-INFINITY, -INFINITY}) {
    std::vector<Estimate> found;
    for (const bool seen : {true, false}) {
      const int64_t first = lists.at(i, seen), end = first + std::min(most, lists.length);
      for (int64_t at = first; at < end && lists.classes[at] >= 0; ++at) {
        if (!(lists.logits[at] < floors[seen]))
          found.push_back({lists.logits[at], lists.classes[at]});
      }
    }
    return found;
  }

  // For the samples that know a round of classes more, or have a new best one. Estimates are best
  // near their anchor, so that class becomes it.
  void estimate_again() {
    std::vector<Question> questions, moved;
    for (int64_t i = 0; i < rows_.count; ++i) {
      Sample& sample = samples_[i];
      Question& question = sample.question;
      const int64_t seen = best_.at(i, true), unseen = best_.at(i, false);
      const int64_t leader =
          best_.classes[best_.logits[unseen] > best_.logits[seen] ? unseen : seen];
      sample.unresolved |= leader < 0;
      if (sample.unresolved || sample.settled) continue;
      if (leader != question.klass) {
        question.klass = leader;
        question.components = s_.rows[leader];
        moved.push_back(question);
      } else if (sample.known.size() < sample.growths.size() + kSecondRound) {
        continue;
      }
      questions.push_back(question);
    }
    if (!moved.empty()) project(moved);
    if (!questions.empty()) estimate(questions);
    for (const Question& question : questions) {
      Sample& sample = samples_[question.sample];
      if (sample.probe) sample.probe->ask_again(query_of(question.sample));
      judge(question.sample);
      if (sample.probe) continue;
      float* estimates = estimates_[question.sample];
      for (const int64_t klass : sample.done) estimates[klass] = -INFINITY;
      sample.likeliest.emplace(std::span(estimates, classes_), s_.seen, 0);
    }
  }

  void judge(int64_t i) {
    Sample& sample = samples_[i];
    std::vector<double> errors = sample.growths;
    errors.resize(sample.known.size());
    for (size_t at = 0; at < errors.size(); ++at) {
      const auto [logit, klass] = sample.known[at];
      errors[at] +=
          double{logit} - (sample.probe ? sample.probe->estimate_of(klass) : estimates_[i][klass]);
    }
    const double count = errors.size();
    sample.shift = std::accumulate(errors.begin(), errors.end(), 0.0) / count;
    double squares = 0;
    for (const double error : errors) squares += std::pow(error - sample.shift, 2);
    sample.spread = std::sqrt(squares / std::max(count - 1, 1.0));
    sample.unresolved = std::isnan(sample.spread);
  }

  BySide<List> lists(int64_t i) const {
    return {List(&best_.logits[best_.at(i, false)], call_.k),
            List(&best_.logits[best_.at(i, true)], call_.k)};
  }

  // Chooses a sample's next round, and gives the logits below which its classes are of no interest.
  BySide<double> choose_round(int64_t i, int64_t most) {
    Sample& sample = samples_[i];
    const BySide<double> needed = logits_that_matter(lists(i), call_.margin, 1);
    BySide<float> floors;
    for (const bool seen : {true, false}) {
      // A side that did not fill its first round has no more classes.
      const double floor = needed[seen] - sample.shift - call_.deviations * sample.spread;
      floors[seen] = sample.tried[seen] < length_ ? INFINITY : floor;
    }
    if (sample.probe) {
      sample.probe->open_down_to(floors);
    } else if (sample.growths.size() == sample.known.size()) {  // the estimates may be new
      sample.likeliest->gather(floors);
    }
    for (const bool seen : {true, false}) {
      take(sample, seen, most, floors[seen]);
      sample.unresolved |= sample.tried[seen] > std::max(call_.sizes[seen], length_);
    }
    sample.unresolved |= sample.met_nan();
    if (sample.unresolved) sample.round.clear();
    return sample.round.empty() ? needed : logits_that_matter(lists(i), call_.margin, call_.k);
  }

  // Returns whether any sample had classes left that might matter.
  bool score_later_round(int64_t most) {
    estimate_again();
    const int64_t count = rows_.count;
    std::vector<float> floors(4 * count);  // [2, samples], and the same for the screen
    for (int64_t i = 0; i < count; ++i) {
      Sample& sample = samples_[i];
      sample.round.clear();
      if (sample.unresolved || sample.settled) continue;
      const BySide<double> least = choose_round(i, most);
      sample.settled = sample.round.empty();
      for (const bool seen : {true, false}) {
        floors[!seen * count + i] = least[seen];
        floors[(2 + !seen) * count + i] = least[seen] - kScreenSlack * sample.spread;
      }
    }
    if (std::ranges::all_of(samples_, [](const Sample& own) { return own.round.empty(); }))
      return false;

    const bool teaches = most <= kMostTeaching;
    const View<const float> exact{floors.data(), 2, count, count},
        screen{&floors[2 * count], 2, count, count};
    Lists found(count, teaches ? std::max(most, length_) : length_);
    const Network& first = s_.rough ? *s_.rough : queries_.network();
    if (teaches) {
      score(first, found, 2 * most, {});
      for (int64_t i = 0; i < count; ++i) {
        std::ranges::copy(listed(found, i, most), std::back_inserter(samples_[i].known));
      }
    } else {
      score(first, found, 0, s_.rough ? screen : exact);
    }
    if (s_.rough) {
      for (int64_t i = 0; i < count; ++i) {
        samples_[i].round = listed(found, i, length_, {screen[1][i], screen[0][i]});
      }
      score(queries_.network(), found, 0, exact);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (!samples_[i].round.empty() && !samples_[i].unresolved) {
        for (const bool seen : {true, false}) merge(found, i, seen);
      }
    }
    return true;
  }

  void merge(const Lists& found, int64_t i, bool seen) {
    const int64_t own = best_.at(i, seen), other = found.at(i, seen), k = length_;
    // Worst first, a sorted list is a heap.
    std::reverse(&best_.logits[own], &best_.logits[own] + k);
    std::reverse(&best_.classes[own], &best_.classes[own] + k);
    const TopK best{&best_.logits[own], &best_.classes[own], k};
    for (int64_t at = other; at < other + k; ++at) best.offer(found.logits[at], found.classes[at]);
    best.sort();
  }

  bool is_close_call(int64_t i) const {
    const BySide<double> sums = log_sums(lists(i));
    const double lead = sums[true] - sums[false] - call_.margin;
    if (std::isnan(lead)) return true;
    const float* own = &best_.logits[best_.at(i, lead > 0)];
    return std::min<double>(std::abs(lead), own[0] - own[1]) < kCloseCall * std::abs(own[0]);
  }

  void settle_close_calls() {
    bool any = false;
    for (int64_t i = 0; i < rows_.count; ++i) {
      Sample& sample = samples_[i];
      sample.round.clear();
      if (!sample.unresolved && is_close_call(i)) sample.round = listed(best_, i, length_);
      any |= !sample.round.empty();
    }
    if (!any) return;
    Lists found(rows_.count, length_);
    score(*s_.fine, found, 0, {});
    for (int64_t i = 0; i < rows_.count; ++i) {
      if (samples_[i].round.empty()) continue;
      for (const int64_t at : {best_.at(i, true), best_.at(i, false)}) {
        std::copy_n(&found.logits[at], length_, &best_.logits[at]);
        std::copy_n(&found.classes[at], length_, &best_.classes[at]);
      }
    }
  }

  void answer(int64_t i) {
    const Sample& sample = samples_[i];
    const int64_t row = rows_.first + i;
    double nearest = INFINITY;
    for (const bool seen : {true, false}) {
      const int64_t first = best_.at(i, seen), klass = best_.classes[first];
      std::copy_n(&best_.logits[first], call_.k, out_.logits[seen][row]);
      std::copy_n(&best_.classes[first], call_.k, out_.classes[seen][row]);
      const double prior = s_.prior && klass >= 0 ? s_.prior[klass] : 0;
      nearest = std::min(nearest, (prior - best_.logits[first]) / call_.scale);
    }
    const BySide<double> sums = log_sums(lists(i));
    const float log_odds = out_.log_odds[row] = sums[true] - sums[false];
    const bool seen = out_.is_seen[row] = log_odds > call_.margin || log_odds == INFINITY;
    out_.label[row] = out_.classes[seen][row][0];
    out_.unresolved[row] =
        sample.unresolved || std::isnan(log_odds) || nearest > call_.most_distance;
    float* work = out_.work[row];
    work[0] = sample.tried[0] + sample.tried[1];
    work[1] = nearest;
    work[2] = sample.first_spread / call_.scale;
    work[3] = sample.latent_distance;
    work[4] = sample.probe ? sample.probe->estimated() : classes_;
  }

  const Shortlist& s_;
  const ShortlistCall& call_;
  const Queries& queries_;
  const Range rows_;
  const Answers& out_;
  Team& team_;
  const int64_t classes_, cells_, divided_;  // the last are the classes in cells
  const std::vector<const Segment*> scanned_;
  Trials encoded_;  // each sample's latest query
  const bool adaptive_;
  const int64_t length_;  // of the lists, which keep a runner-up even at a k of 1
  Lists best_;
  std::vector<Sample> samples_;
  Buffer<float> inputs_, memory_;
  View<float> estimates_;
  View<const float> x_, terms_;
};

}  // namespace

void gate_by_shortlist(const Shortlist& shortlist, const ShortlistCall& call, const Answers& out,
                       Team& team) {
  const int64_t samples = call.x.rows, work = shortlist.queries->network().work();
  if (samples == 0) return;
  if (samples == 1) return Group(shortlist, call, {0, 1}, out, team).run();
  const int64_t size = std::min(std::clamp(work / kWorkPerSample, kLeastGroup, kMostGroup),
                                ceil_div(samples, 2 * team.size()));
  team.run(ceil_div(samples, size), [&](int64_t task, int) {
    Team alone(1);
    Group(shortlist, call, piece(task, size, samples), out, alone).run();
  });
}

}  // namespace pyzsl::cpu
