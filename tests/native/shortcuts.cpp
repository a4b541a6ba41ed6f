// The searches that pass over most classes: the shortlist, its cells, and the sieve.
#include "checks.h"
#include "cpu/screen.h"
#include "cpu/shortlist.h"
#include "plans.h"

namespace pyzsl::test {
namespace {

// A generator that adds a sample's latent to the class, in numbers whose sums are exact. Classes
// differ most in their first outputs, and the index knows only those.
struct Translation {
  static constexpr int64_t kSamples = 5, kWidth = 37, kComponents = 11, kCentres = 2, kLength = 3;

  Translation(int64_t classes, Random& random)
      : x(kSamples, kWidth),
        z(kSamples, kWidth),
        terms(classes, kWidth),
        rows(classes, kComponents + kCentres),
        identity(kWidth, kWidth),
        zeros(kCentres, kWidth),
        centres(kCentres, kWidth),
        basis(kCentres * kComponents, kWidth + kComponents),
        prior(1, classes),
        logits(kSamples, classes),
        seen(1, classes) {
    for (int64_t d = 0; d < kWidth; ++d) identity[d][d] = 1;
    for (int64_t row = 0; row < basis.rows; ++row) {
      basis[row][row % kComponents] = basis[row][kWidth + row % kComponents] = 1;
    }
    centres[1][0] = 20;
    for (int64_t c = 0; c < classes; ++c) {
      for (int64_t d = 0; d < kWidth; ++d) {
        terms[c][d] = between(random, -8, 8) / (d < 4 ? 1.0f : 8.0f);
      }
      std::copy_n(terms[c], kComponents, rows[c]);
      const float length = std::inner_product(rows[c], rows[c] + kComponents, rows[c], 0.0f);
      std::fill_n(rows[c] + kComponents, kCentres, length);
      prior[0][c] = between(random, -8, 8) / 8.0f;
      seen[0][c] = between(random, 0, 2) == 0;
    }
    for (int64_t b = 0; b < kSamples; ++b) {
      const float* own = terms[between(random, 0, classes - 1)];
      for (int64_t d = 0; d < kWidth; ++d) {
        z[b][d] = 10 + between(random, -8, 8) / 4.0f;  // which keeps every hidden unit on
        x[b][d] = z[b][d] + own[d] + between(random, -4, 4) / 8.0f;
      }
      for (int64_t c = 0; c < classes; ++c) {
        logits[b][c] = prior[0][c];
        for (int64_t d = 0; d < kWidth; ++d) {
          logits[b][c] -= std::pow(z[b][d] + terms[c][d] - x[b][d], 2);
        }
      }
    }
  }

  cpu::Network network(const std::string& precision, cpu::Team& team) const {
    const cpu::SearchKernels& kernels = cpu::search_kernels_for(cpu::instruction_set(), precision);
    return {kernels, leaky_sum(kWidth, 0.2f), cpu::Layer(kernels, identity.input(), zeros[0], team),
            Activation::identity};
  }

  Lists exact() const { return ranking(logits, {kSamples, terms.rows}, seen[0], kLength); }

  const Table<float> x, z, terms, rows, identity, zeros, centres, basis, prior, logits;
  const Table<uint8_t> seen;
};

View<const float> some_rows(const Table<float>& table, int64_t first, int64_t count) {
  return {table[first], count, table.columns, table.stride};
}

// The first `count` classes, in cells of unequal sizes by their first output.
cpu::Cells cells_of(const Translation& e, int64_t count, const cpu::SearchKernels& kernels,
                    cpu::Team& team) {
  std::vector<int64_t> classes(count), starts = {0};
  std::iota(classes.begin(), classes.end(), 0);
  std::ranges::stable_sort(classes, {}, [&](int64_t c) { return e.terms[c][0]; });
  while (starts.back() < count) {
    starts.push_back(std::min(count, starts.back() + 1 + 9 * (std::ssize(starts) % 5)));
  }
  const Table<float> middles(starts.size() - 1, e.rows.columns), radii(1, middles.rows, 0, 8);
  for (int64_t cell = 0; cell < middles.rows; ++cell) {
    std::copy_n(e.rows[classes[starts[cell]]], middles.columns, middles[cell]);
  }
  return {
      kernels, {e.rows.input(), classes, starts, middles.input(), radii[0]}, e.kComponents, team};
}

// A shortlist that takes every class, or doubts every estimate, gives the exact lists.
void check_shortlist(const Translation& e, const std::string& table, int64_t in_cells,
                     float deviations, cpu::Team& team) {
  const int64_t samples = e.kSamples, classes = e.terms.rows, k = e.kLength;
  const cpu::SearchKernels& kernels = cpu::search_kernels_for(cpu::instruction_set(), table);
  const cpu::Network network = e.network("float32", team), rough = e.network("int8", team);
  const cpu::Queries queries(network,
                             {e.centres.input(), e.basis.input(), e.zeros.input(), e.zeros.input()},
                             Metric::sqeuclidean, team);
  const int64_t half = (classes - in_cells) / 2, rest = classes - in_cells - half;
  const cpu::Segment one(kernels, some_rows(e.rows, in_cells, half), e.kComponents, team),
      other(kernels, some_rows(e.rows, in_cells + half, rest), e.kComponents, team);
  std::optional<cpu::Cells> cells;
  std::optional<cpu::Roster> roster;
  if (in_cells)
    roster.emplace(cells.emplace(cells_of(e, in_cells, kernels, team)), e.seen[0], e.prior[0]);
  const std::vector<double> bias(e.kWidth);
  const cpu::Shortlist shortlist{.queries = &queries,
                                 .rough = table == "int8" ? &rough : nullptr,
                                 .fine = &network,
                                 .rows = e.rows.input(),
                                 .roster = roster ? &*roster : nullptr,
                                 .segments = {&one, &other},
                                 .order = nullptr,
                                 .latent_weight = e.identity.input(),
                                 .latent_bias = bias.data(),
                                 .class_terms = e.terms.input(),
                                 .seen = e.seen[0],
                                 .prior = e.prior[0],
                                 .offsets = e.prior[0],
                                 .far = nullptr};
  const cpu::ShortlistCall call{.x = e.x.input(),
                                .z = e.z.input(),
                                .sample_terms = {},
                                .k = k,
                                .scale = 1,
                                .margin = NAN,
                                .sizes = {classes, classes},
                                .deviations = deviations,
                                .most_distance = INFINITY,
                                .most_spread = INFINITY,
                                .most_latent_distance = INFINITY,
                                .reach = 1e4};
  const Table<int64_t> label(1, samples);
  const Table<bool> is_seen(1, samples), unresolved(1, samples, 0, true);
  const Table<float> log_odds(1, samples), work(samples, 5);
  check_ranking(e.exact(), false, [&](const cpu::Ranking& out) {
    const auto sides = [&]<class T>(View<T> both) -> cpu::BySide<View<T>> {
      return {{{both[samples], samples, k, k}, {both[0], samples, k, k}}};
    };
    cpu::gate_by_shortlist(shortlist, call,
                           {sides(out.logits), sides(out.classes), label[0], is_seen[0],
                            unresolved[0], log_odds[0], work.view()},
                           team);
  });
  check("unresolved", unresolved, {1, samples});
}

// Along the first outputs, where it rules out most classes.
void check_sieve(const Translation& e, cpu::Team& team) {
  constexpr int kDirections = cpu::kSieveDirections;
  const int64_t samples = e.kSamples, tried = 64;
  const Table<float> weights(samples, e.kWidth * kDirections), offsets(samples, kDirections);
  const Table<int64_t> first(samples, tried);
  for (int64_t b = 0; b < samples; ++b) {
    for (int r = 0; r < kDirections; ++r) {
      weights[b][r * kDirections + r] = 1;
      offsets[b][r] = -e.x[b][r];
    }
    std::iota(first[b], first[b] + tried, b);
  }
  const cpu::Network network = e.network("float32", team);
  const cpu::Search search{.x = e.x.input(),
                           .sample_terms = e.z.input(),
                           .class_terms = e.terms.input(),
                           .seen = e.seen[0],
                           .prior = e.prior[0],
                           .first = {samples, tried, first.input()},
                           .rest = {samples, e.terms.rows}};
  check_ranking(e.exact(), false, [&](const cpu::Ranking& out) {
    cpu::Leaders leaders(search, out, team);
    cpu::score_slots(search, network, search.first, {}, leaders, team);
    const cpu::Sieve sieve{weights.input(), offsets.input(), 0, 1e-3f};
    const Table<int64_t> left(1, 1, 0, cpu::sift(search, network, sieve, leaders, team).size());
    check("samples that the sieve left", left, {1, 1});
    leaders.finish();
  });
}

}  // namespace

void test_shortcuts(Random& random) {
  const Translation example(301, random);
  everywhere("a shortlist", [&](cpu::Team& team) {
    for (const char* table : {"float32", "int8"}) {
      for (const float deviations : {-1.0f, 1e4f})
        check_shortlist(example, table, 0, deviations, team);
      check_shortlist(example, table, 270, 1e4f, team);
    }
  });
  everywhere("the sieve", [&](cpu::Team& team) { check_sieve(example, team); });
}

}  // namespace pyzsl::test
