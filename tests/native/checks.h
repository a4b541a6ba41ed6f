// Compares results with their references, on every instruction set that this CPU runs.
#pragma once

#include <cstdio>
#include <functional>
#include <map>
#include <string>

#include "cpu/dispatch.h"
#include "reference.h"

namespace pyzsl::test {

struct Tally {
  int64_t checks = 0, failures = 0;
};

inline std::map<std::string, Tally> tallies;
inline std::string context;

// Runs `body` on each instruction set, with one thread and with three.
inline void everywhere(const std::string& name, const std::function<void(cpu::Team&)>& body) {
  for (const std::string& set : cpu::instruction_sets()) {
    cpu::set_instruction_set(set);
    for (const int threads : {1, 3}) {
      context = name + ", " + set + ", " + std::to_string(threads) + " threads";
      cpu::Team team(threads);
      body(team);
    }
  }
}

template <class T>
void check(const std::string& name, const Table<T>& found, const Table<Expected>& expected) {
  Tally& tally = tallies[cpu::instruction_set()];
  ++tally.checks;
  for (int64_t row = 0; row < expected.rows; ++row) {
    for (int64_t column = 0; column < expected.columns; ++column) {
      const double value = found[row][column];
      const auto [answer, slack] = expected[row][column];
      if (value == answer || std::abs(value - answer) <= slack) continue;
      if (std::isnan(value) && std::isnan(answer)) continue;
      std::fprintf(stderr, "%s: %s[%ld, %ld] is %.9g, not %.9g +- %.2g\n", context.c_str(),
                   name.c_str(), long(row), long(column), value, answer, slack);
      ++tally.failures;
      return;
    }
  }
}

inline Table<Expected> exactly(const Table<float>& values) {
  Table<Expected> out(values.rows, values.columns);
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t column = 0; column < out.columns; ++column) {
      out[row][column].value = values[row][column];
    }
  }
  return out;
}

inline void check_ranking(const Lists& expected, bool normalize,
                          const std::function<void(const cpu::Ranking&)>& rank) {
  const int64_t samples = expected.normalizer.columns, k = expected.logits.columns;
  const Table<float> logits(2 * samples, k, 0, 7), peak(1, samples), log_sum(1, samples);
  const Table<int64_t> classes(2 * samples, k, 0, 7);
  cpu::Ranking out{logits.view(), classes.view(), {}};
  if (normalize) out.normalizer = {peak[0], log_sum[0]};
  rank(out);
  check("best logits", logits, expected.logits);
  check("best classes", classes, expected.classes);
  if (!normalize) return;
  const Table<double> normalizer(1, samples);
  for (int64_t b = 0; b < samples; ++b) normalizer[0][b] = double{peak[0][b]} + log_sum[0][b];
  check("normalizer", normalizer, expected.normalizer);
}

// The parts of the test program.
void test_operations(Random& random);
void test_plans(Random& random);
void test_prototype_tables(Random& random);
void test_shortcuts(Random& random);

void check_search(const Example& e, const Table<Expected>& distance, const std::string& precision,
                  int64_t k, cpu::Team& team);

}  // namespace pyzsl::test
