// Estimates the logits of a huge catalogue's nearest cells alone. See pyzsl/nn/_cells.py.
#pragma once

#include "cpu/estimates.h"

namespace pyzsl::cpu {

// The first classes of an index, divided into cells.
struct Partition {
  View<const float> rows;            // the index's
  std::span<const int64_t> classes;  // cell after cell; a class's position here is its place
  std::span<const int64_t> starts;   // each cell's first place, and then the number of places
  View<const float> middles;         // a row like the index's for each cell
  const float* radii;
};

// A partition as the kernels read it.
struct Cells {
  Cells(const SearchKernels& kernels, const Partition& given, int64_t components, Team& team);
  Cells(Cells&&) = default;

  int64_t count() const { return middles.classes(); }

  Segment middles;
  std::vector<std::optional<Segment>> members;
  std::vector<int64_t> classes, starts;
  std::vector<float> radii;
};

// What one catalogue says of the cells' classes.
struct Roster {
  // `offsets` is optional: each class's prior, or -inf if it is not present.
  Roster(const Cells& cells, const uint8_t* seen, const float* offsets);

  const Cells& cells;
  std::vector<uint8_t> seen;  // by place
  std::vector<float> offsets;
  std::vector<float> tops;             // each cell's largest offset; like those, it may be empty
  BySide<std::vector<uint8_t>> holds;  // whether a cell has a class of the side to give
};

// Hands out one sample's classes like `Likeliest`, but only those of the cells that it has opened.
class Probe {
 public:
  // The arguments of `Segment::scan`, and what they gave for the cells' middles and then for the
  // tail: the classes that came after the partition. The probe overwrites those `scores`.
  struct Query {
    Trial* trial;
    int64_t centre;
    float weight;
    std::span<float> scores;
  };

  // Opens the nearest cells until each side can give `least` classes. A cell's promise is then its
  // middle's score, plus `reach` deviations of its classes' estimates.
  Probe(const Roster& roster, const uint8_t* tail_seen, Query query, int64_t least, float reach);

  // Estimates the same classes by a better query.
  void ask_again(Query query);

  // Opens cells in order of their promise, while that reaches the floor of a side that they hold,
  // and the best estimate that waits above its own floor.
  void open_down_to(BySide<float> floors);

  // Whether a closed cell's promise reaches the floor of a side that it holds.
  bool promises(BySide<float> floors) { return !closed(floors, 1).empty(); }

  bool met_nan() const { return met_nan_; }
  int64_t estimated() const { return std::ssize(estimates_); }
  std::span<const Estimate> take(bool seen, int64_t most, float floor);
  // Of a class that has been handed out, by the latest query.
  float estimate_of(int64_t klass) const;

 private:
  // A position is among the estimates: the tail's, and then the open cells'.
  struct Opened {
    int64_t position, cell;
  };

  void start(Query query);
  // The best `most` closed cells, in order, whose scores reach the floor of a side that they hold.
  std::vector<Estimate> closed(BySide<float> floors, int64_t most);
  void prefetch(std::span<const Estimate> cells, int64_t next) const;
  std::span<float> open(int64_t cell);
  std::span<float> scan(Opened opened);
  void add_offsets(Opened opened);
  void add_allowance();
  // The best of these estimates that reaches its side's floor, or `best` if that is more.
  float best_of(std::span<const float> some, BySide<float> floors, float best) const;
  int64_t class_at(int64_t position) const;

  const Roster& roster_;
  const Cells& cells_;
  const Kernels& kernels_;
  const int64_t least_;
  Query query_;          // an open cell's score is -inf
  float allowance_ = 0;  // for each unit of a cell's radius
  bool met_nan_ = false;
  std::vector<Opened> opened_;
  std::vector<float> estimates_;  // -inf once handed out
  std::vector<uint8_t> seen_;
  std::optional<Likeliest> likeliest_;  // of the estimates, unless they have changed
  std::vector<Estimate> handed_;
  std::vector<int64_t> handed_positions_;
};

}  // namespace pyzsl::cpu
