#include "cpu/cells.h"

#include <cfloat>
#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/dispatch.h"

namespace pyzsl::cpu {
namespace {

// The cells that are opened first, and the classes in them for each that a side must give at once.
constexpr int64_t kFirstCells = 4, kFoundPerTaken = 4;
// So many cells are on their way from memory while one is scanned.
constexpr int64_t kAhead = 2;
constexpr int64_t kCellsPerTask = 64;
constexpr float kNoFloor = -FLT_MAX;

}  // namespace

Cells::Cells(const SearchKernels& kernels, const Partition& given, int64_t components, Team& team)
    : middles(kernels, given.middles, components, team),
      members(count()),
      classes(given.classes.begin(), given.classes.end()),
      starts(given.starts.begin(), given.starts.end()),
      radii(given.radii, given.radii + count()) {
  const int64_t width = given.rows.columns;
  team.run(ceil_div(count(), kCellsPerTask), [&](int64_t task, int) {
    Team alone(1);
    std::vector<float> rows;
    const Range some = piece(task, kCellsPerTask, count());
    for (int64_t cell = some.first; cell < some.first + some.count; ++cell) {
      const int64_t size = starts[cell + 1] - starts[cell];
      rows.resize(size * width);
      for (int64_t i = 0; i < size; ++i) {
        std::copy_n(given.rows[classes[starts[cell] + i]], width, &rows[i * width]);
      }
      members[cell].emplace(kernels, View<const float>{rows.data(), size, width, width}, components,
                            alone);
    }
  });
}

Roster::Roster(const Cells& cells, const uint8_t* given_seen, const float* given_offsets)
    : cells(cells), seen(cells.classes.size()), offsets(given_offsets ? seen.size() : 0) {
  for (std::vector<uint8_t>& side : holds) side.resize(cells.count());
  if (given_offsets) tops.resize(cells.count(), -INFINITY);
  for (int64_t cell = 0; cell < cells.count(); ++cell) {
    BySide<bool> any = {};
    for (int64_t place = cells.starts[cell]; place < cells.starts[cell + 1]; ++place) {
      const int64_t klass = cells.classes[place];
      const bool side = given_seen[klass];
      seen[place] = side;
      const float offset = given_offsets ? offsets[place] = given_offsets[klass] : 0;
      if (given_offsets) tops[cell] = std::max(tops[cell], offset);
      any[true] |= side & (offset > -INFINITY);
      any[false] |= !side & (offset > -INFINITY);
    }
    for (const bool side : {true, false}) holds[side][cell] = any[side];
  }
}

Probe::Probe(const Roster& roster, const uint8_t* tail_seen, Query query, int64_t least,
             float reach)
    : roster_(roster),
      cells_(roster.cells),
      kernels_(kernels_for(Dtype::float32)),
      least_(least),
      estimates_(query.scores.size() - cells_.count()),
      seen_(tail_seen, tail_seen + estimates_.size()) {
  start(query);
  BySide<int64_t> found = {};
  double squares = 0, squared_radii = 0;  // of the estimates about their cell's mean
  for (const bool side : {false, true}) {
    BySide<float> floors = {INFINITY, INFINITY};
    floors[side] = kNoFloor;
    // Cells whose classes coincide tell nothing of the deviation.
    for (int64_t most = kFirstCells; found[side] < kFoundPerTaken * least || squared_radii == 0;
         most *= 2) {
      const std::vector<Estimate> nearest = closed(floors, most);
      for (int64_t i = 0; i < std::ssize(nearest); ++i) {
        prefetch(nearest, i);
        const std::span<float> own = open(nearest[i].klass);
        if (const double radius = cells_.radii[nearest[i].klass]; radius > 0) {
          const double mean = std::reduce(own.begin(), own.end(), 0.0) / own.size();
          for (const float estimate : own) squares += (estimate - mean) * (estimate - mean);
          squared_radii += own.size() * radius * radius;
        }
        add_offsets(opened_.back());
        const uint8_t* seen = &seen_[opened_.back().position];
        for (size_t at = 0; at < own.size(); ++at) found[seen[at]] += own[at] > -INFINITY;
      }
      if (std::ssize(nearest) < most) break;
    }
  }
  if (squared_radii > 0) allowance_ = reach * std::sqrt(squares / squared_radii);
  add_allowance();
}

void Probe::start(Query query) {
  query_ = query;
  std::ranges::copy(query.scores.subspan(cells_.count()), estimates_.begin());
  if (roster_.tops.empty()) return;
  float* scores = query.scores.data();
  kernels_.search.combine(scores, roster_.tops.data(), cells_.count(), false, scores);
}

void Probe::add_allowance() {
  const float allowance = allowance_, *radii = cells_.radii.data();
  const std::span<float> scores = query_.scores.first(cells_.count());
  for (size_t cell = 0; cell < scores.size(); ++cell) scores[cell] += allowance * radii[cell];
}

void Probe::ask_again(Query query) {
  start(query);
  add_allowance();
  for (const Opened opened : opened_) {
    scan(opened);
    add_offsets(opened);
  }
  for (size_t i = 0; i < handed_.size(); ++i) {
    handed_[i].logit = std::exchange(estimates_[handed_positions_[i]], -INFINITY);
  }
  likeliest_.reset();
}

std::vector<Estimate> Probe::closed(BySide<float> floors, int64_t most) {
  const float* scores = query_.scores.data();
  const uint8_t* holds_seen = roster_.holds[true].data();
  const int64_t count = cells_.count();
  std::vector<Estimate> found;
  const auto keep_best = [&] {
    std::nth_element(found.begin(), found.begin() + most - 1, found.end());
    found.resize(most);
    for (float& floor : floors) floor = std::max(floor, found.back().logit);
  };
  for (float& floor : floors) floor = std::max(floor, kNoFloor);
  for (int64_t cell = 0; cell < count; ++cell) {
    cell += kernels_.find_contender(scores + cell, holds_seen + cell, count - cell,
                                    std::min(floors[true], floors[false]), floors[false]);
    if (cell == count) break;
    if ((met_nan_ |= !(scores[cell] < INFINITY))) return {};
    const auto serves = [&](bool side) {
      return roster_.holds[side][cell] && scores[cell] >= floors[side];
    };
    if (serves(true) || serves(false)) found.push_back({scores[cell], cell});
    if (std::ssize(found) == 2 * most) keep_best();
  }
  if (std::ssize(found) > most) keep_best();
  std::sort(found.begin(), found.end());
  return found;
}

void Probe::prefetch(std::span<const Estimate> cells, int64_t next) const {
  const int64_t end = std::min(next + kAhead + 1, std::ssize(cells));
  for (int64_t i = next ? next + kAhead : 0; i < end; ++i) {
    cells_.members[cells[i].klass]->prefetch(query_.centre);
    __builtin_prefetch(&roster_.seen[cells_.starts[cells[i].klass]]);
  }
}

std::span<float> Probe::open(int64_t cell) {
  opened_.push_back({estimated(), cell});
  const auto seen = roster_.seen.begin();
  seen_.insert(seen_.end(), seen + cells_.starts[cell], seen + cells_.starts[cell + 1]);
  likeliest_.reset();
  return scan(opened_.back());
}

// Whole panels overrun the cell's end, so cells are scanned in the order of their positions.
std::span<float> Probe::scan(Opened opened) {
  const Segment& members = *cells_.members[opened.cell];
  estimates_.resize(opened.position + members.panels() * members.kernels().columns);
  float* out = &estimates_[opened.position];
  members.scan(*query_.trial, query_.centre, query_.weight, {0, members.panels()}, out);
  estimates_.resize(opened.position + members.classes());
  query_.scores[opened.cell] = -INFINITY;
  return {out, size_t(members.classes())};
}

void Probe::add_offsets(Opened opened) {
  if (roster_.offsets.empty()) return;
  float* own = &estimates_[opened.position];
  kernels_.search.combine(own, &roster_.offsets[cells_.starts[opened.cell]],
                          cells_.members[opened.cell]->classes(), false, own);
}

float Probe::best_of(std::span<const float> some, BySide<float> floors, float best) const {
  const uint8_t* seen = seen_.data() + (some.data() - estimates_.data());
  for (int64_t i = 0, count = std::ssize(some); i < count; ++i) {
    i += kernels_.find_contender(&some[i], seen + i, count - i, std::max(floors[true], best),
                                 std::max(floors[false], best));
    if (i < count) best = std::max(best, some[i]);
  }
  return best;
}

void Probe::open_down_to(BySide<float> floors) {
  float best = best_of(estimates_, floors, kNoFloor);
  const std::vector<Estimate> promising =
      closed({std::max(floors[0], best), std::max(floors[1], best)}, cells_.count());
  for (int64_t i = 0; i < std::ssize(promising) && promising[i].logit >= best; ++i) {
    prefetch(promising, i);
    const std::span<float> own = open(promising[i].klass);
    add_offsets(opened_.back());
    best = best_of(own, floors, best);
  }
}

std::span<const Estimate> Probe::take(bool seen, int64_t most, float floor) {
  if (!likeliest_) likeliest_.emplace(estimates_, seen_.data(), floor > -INFINITY ? 0 : least_);
  const size_t before = handed_.size();
  for (const auto [logit, position] : likeliest_->take(seen, most, floor)) {
    handed_.push_back({logit, class_at(position)});
    handed_positions_.push_back(position);
    estimates_[position] = -INFINITY;
  }
  met_nan_ |= likeliest_->met_nan();
  return std::span(handed_).subspan(before);
}

float Probe::estimate_of(int64_t klass) const {
  return std::ranges::find(handed_, klass, &Estimate::klass)->logit;
}

int64_t Probe::class_at(int64_t position) const {
  const auto after = std::ranges::upper_bound(opened_, position, {}, &Opened::position);
  if (after == opened_.begin()) return std::ssize(cells_.classes) + position;
  return cells_.classes[cells_.starts[after[-1].cell] + position - after[-1].position];
}

}  // namespace pyzsl::cpu
