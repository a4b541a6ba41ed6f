#include "cpu/dispatch.h"
#include "cpu/generator.h"
#include "cpu/reduce.h"

namespace pyzsl::cpu {
namespace {

// Calls visit(sample, lane, slots, values) on every run of distances, multiplied by `factor`.
template <class Visit>
void scan(const Problem& problem, Generator& generator, const Lanes& lanes, float factor,
          Visit visit) {
  for_each_wave(problem.slots, generator.wave_limit(), [&](const Wave& wave) {
    generator.generate(wave);
    lanes.for_each_run(wave, [&](int64_t sample, int64_t lane, Range slots) {
      float values[kRunLength];
      generator.distances(sample, slots, values);
      for (int64_t i = 0; i < slots.count; ++i) values[i] *= factor;
      visit(sample, lane, slots, values);
    });
  });
}

}  // namespace

void distance(const Problem& problem, View<float> out, Team& team) {
  Generator generator(problem, team);
  scan(problem, generator, Lanes(problem.slots, team), 1,
       [&](int64_t sample, int64_t, Range slots, const float* distances) {
         std::copy_n(distances, slots.count, out[sample] + slots.first);
       });
}

void loss(const Problem& problem, const int64_t* target, float scale, float* out,
          Normalizer<float> normalizer, Team& team) {
  Generator generator(problem, team);
  const Lanes lanes(problem.slots, team);
  RunningSoftmax softmax(generator.kernels(), problem.slots.samples, lanes);
  float* target_logit = out;
  scan(problem, generator, lanes, -scale,
       [&](int64_t sample, int64_t lane, Range slots, const float* logits) {
         softmax.add(sample, lane, logits, slots.count);
         for (int64_t i = 0; i < slots.count; ++i) {
           if (problem.slots.class_at(sample, slots.first + i) == target[sample]) {
             target_logit[sample] = logits[i];
           }
         }
       });
  softmax.finish(normalizer);
  for (int64_t sample = 0; sample < problem.slots.samples; ++sample) {
    out[sample] = (normalizer.peak[sample] - target_logit[sample]) + normalizer.log_sum[sample];
  }
}

void rank_counterfactuals(const Problem& problem, const uint8_t* seen, float scale,
                          const Ranking& out, Team& team) {
  Generator generator(problem, team);
  const Lanes lanes(problem.slots, team);
  RunningRanking ranking(generator.kernels(), problem.slots, seen, lanes, out);
  scan(problem, generator, lanes, -scale,
       [&](int64_t sample, int64_t lane, Range slots, const float* logits) {
         ranking.add(sample, lane, slots, logits);
       });
  ranking.finish();
}

void rank_logits(const Matrix& logits, const uint8_t* seen, const Ranking& out, Team& team) {
  // Waves hold no memory here. They only bound the time between two polls.
  constexpr int64_t kWaveLimit = 1 << 24;
  const Kernels& kernels = kernels_for(Dtype::float32);
  const Slots all{logits.rows, logits.columns};
  const Lanes lanes(all, team);
  RunningRanking ranking(kernels, all, seen, lanes, out);
  for_each_wave(all, kWaveLimit, [&](const Wave& wave) {
    lanes.for_each_run(wave, [&](int64_t sample, int64_t lane, Range slots) {
      const Run run = logits.at(sample, slots.first);
      if (run.dtype == Dtype::float32) {
        const auto* values = static_cast<const float*>(run.data);
        if (slots.first == 0 && lanes.count() == 1) ranking.preview(sample, values, all.count);
        return ranking.add(sample, lane, slots, values);
      }
      float wide[kRunLength];
      kernels.widen(run, slots.count, wide);
      ranking.add(sample, lane, slots, wide);
    });
  });
  ranking.finish();
}

}  // namespace pyzsl::cpu
