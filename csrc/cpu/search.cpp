#include "cpu/search.h"

#include "cpu/scorer.h"

namespace pyzsl::cpu {

void search(const Search& search, const Network& network, const Ranking& out, Team& team) {
  Leaders leaders(search, out, team);
  std::vector<bool> tried;
  score_slots(search, network, search.first, tried, leaders, team);
  if (!search.rest.candidates && search.first.count) {
    const int64_t samples = search.x.rows;
    tried.resize(samples * search.class_terms.rows);
    for (int64_t sample = 0; sample < samples; ++sample) {
      for (int64_t slot = 0; slot < search.first.count; ++slot) {
        const int64_t klass = search.first.class_at(sample, slot);
        if (klass >= 0) tried[klass * samples + sample] = true;
      }
    }
  }
  score_slots(search, network, search.rest, tried, leaders, team);
  leaders.finish();
}

}  // namespace pyzsl::cpu
