// Prototypes and samples rounded to bytes, with terms that bound what the rounding has lost.
//
// About a centre c, a prototype is c + v and a sample is a c + u, and the negative distance is
//   2 u.v - |v|^2 - |u|^2   for the squared distance, where a = 1;
//   u.v + a c.v + x.c       for the dot product and the cosine, where a makes u shortest.
// Only u.v needs both. If rounding gives u' and v', then by Cauchy and Schwarz
//   u.v <= u'.v' + |u| |v - v'| + |u - u'| |v'|.
#pragma once

#include <span>
#include <vector>

#include "cpu/bounds.h"
#include "cpu/team.h"

namespace pyzsl::cpu {

// Sums of products of bytes must fit 32 bits.
constexpr int64_t kMostRoundedWidth = 1 << 16;

// A row as it is measured: in double precision, and for the cosine at length 1.
void widen_for(Metric metric, std::span<const float> row, double* out);

class Rounding {
 public:
  // The centre may be any finite point. One among the prototypes gives the tightest bounds.
  Rounding(const PrototypeKernels& kernels, Metric metric, std::span<const float> centre);

  // Words in a row of bytes, and in a panel.
  int64_t depth() const { return ceil_div(centre_.size(), sizeof(Word)); }
  int64_t panel_size() const { return (kPanelHeadWords + depth()) * kernels_.columns; }

  // Fills `panels` from the first prototypes. One that is not finite gets NaN as its bound.
  void pack(View<const float> prototypes, View<Word> panels, Team& team) const;

  // For a finite `x` from `widen_for`. `offset` is scratch of its size, and `words` gets its bytes.
  RoundedSample sample(const double* x, double scale, double* offset, Word* words) const;

 private:
  void pack_column(const float* prototype, double* offset, Word* words, Word* panel,
                   int column) const;

  const PrototypeKernels& kernels_;
  Metric metric_;
  std::vector<double> centre_;
  double centre_square_;
  double tolerance_;  // well above the relative error of a sum over a row in double precision
};

}  // namespace pyzsl::cpu
