#include "bindings/call.h"

namespace pyzsl::cpu {
namespace {

std::span<Word> words_of(py::handle packed) {
  const auto words = optional_view<Word>(packed, "packed", 1, kAny);
  return {words.data, static_cast<size_t>(words.columns)};
}

Problem problem_of(py::handle source) {
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return Tensor(source.attr(name), name, rows, columns);
  };
  Problem p{};
  p.weight = field("weight", kAny, kAny).matrix();
  p.x = field("x", kAny, p.weight.rows).view<const float>();
  p.sample_hidden = field("sample_hidden", p.x.rows, p.weight.columns).view<const float>();
  p.class_hidden = field("class_hidden", kAny, p.weight.columns).matrix();
  p.bias = field("bias", 1, p.weight.rows).view<const float>().data;
  p.slots = slots_of(source.attr("candidates"), p.x.rows, p.class_hidden.rows);
  p.activation = activation_named(source.attr("activation").cast<std::string>());
  if (!ends_generator(p.activation)) throw py::value_error("activation cannot end a generator");
  p.hidden_activation = activation_named(source.attr("hidden_activation").cast<std::string>());
  p.metric = metric_named(source.attr("metric").cast<std::string>());
  p.negative_slope = source.attr("negative_slope").cast<float>();
  p.packed = words_of(source.attr("packed"));
  return p;
}

Gradients gradients_of(const py::sequence& out, const Problem& p) {
  const int64_t samples = p.x.rows, outputs = p.weight.rows, hidden = p.weight.columns;
  return {optional_view<float>(out[0], "grad_x", samples, outputs),
          optional_view<float>(out[1], "grad_sample_hidden", samples, hidden),
          optional_view<float>(out[2], "grad_class_hidden", p.class_hidden.rows, hidden),
          optional_view<float>(out[3], "grad_weight", outputs, hidden),
          optional_view<float>(out[4], "grad_bias", 1, outputs)};
}

}  // namespace

void bind_operations(py::module_& m) {
  m.def("distance", [](py::handle problem, py::handle out, int threads) {
    const Problem p = problem_of(problem);
    const auto view = Tensor(out, "out", p.slots.samples, p.slots.count).view<float>();
    run(threads, [&](Team& team) { distance(p, view, team); });
  });

  m.def(
      "distance_backward", [](py::handle problem, py::handle grad, py::sequence out, int threads) {
        const Problem p = problem_of(problem);
        const auto view = Tensor(grad, "grad", p.slots.samples, p.slots.count).view<const float>();
        const Gradients gradients = gradients_of(out, p);
        run(threads, [&](Team& team) { distance_backward(p, view, gradients, team); });
      });

  m.def("loss", [](py::handle problem, py::handle target, float scale, py::handle out,
                   py::handle normalizer, int threads) {
    const Problem p = problem_of(problem);
    const auto* targets = vector_of<const int64_t>(target, "target", p.x.rows);
    auto* losses = vector_of<float>(out, "out", p.x.rows);
    const auto parts = Tensor(normalizer, "normalizer", 2, p.x.rows).view<float>();
    run(threads, [&](Team& team) { loss(p, targets, scale, losses, {parts[0], parts[1]}, team); });
  });

  m.def("loss_backward", [](py::handle problem, py::handle target, float scale,
                            py::handle normalizer, py::handle grad, py::sequence out, int threads) {
    const Problem p = problem_of(problem);
    const auto* targets = vector_of<const int64_t>(target, "target", p.x.rows);
    const auto parts = Tensor(normalizer, "normalizer", 2, p.x.rows).view<const float>();
    const auto* grads = vector_of<const float>(grad, "grad", p.x.rows);
    const Gradients gradients = gradients_of(out, p);
    run(threads, [&](Team& team) {
      loss_backward(p, targets, scale, {parts[0], parts[1]}, grads, gradients, team);
    });
  });

  m.def("rank_counterfactuals",
        [](py::handle problem, py::handle seen, float scale, py::handle best_logits,
           py::handle best_classes, py::handle normalizer, int threads) {
          const Problem p = problem_of(problem);
          const auto* flags = vector_of<const uint8_t>(seen, "seen", p.class_hidden.rows);
          const Ranking ranking = ranking_of(best_logits, best_classes, normalizer, p.x.rows);
          run(threads, [&](Team& team) { rank_counterfactuals(p, flags, scale, ranking, team); });
        });

  m.def("rank_logits", [](py::handle logits, py::handle seen, py::handle best_logits,
                          py::handle best_classes, py::handle normalizer, int threads) {
    const Matrix matrix = Tensor(logits, "logits", kAny, kAny).matrix();
    const auto* flags = vector_of<const uint8_t>(seen, "seen", matrix.columns);
    const Ranking ranking = ranking_of(best_logits, best_classes, normalizer, matrix.rows);
    run(threads, [&](Team& team) { rank_logits(matrix, flags, ranking, team); });
  });

  m.def("packed_size", [](py::handle weight) {
    return packed_size(Tensor(weight, "weight", kAny, kAny).matrix());
  });

  m.def("pack_weight", [](py::handle weight, py::handle out, int threads) {
    const Matrix matrix = Tensor(weight, "weight", kAny, kAny).matrix();
    const std::span<Word> words = words_of(out);
    run(threads, [&](Team& team) { pack_weight(matrix, words, team); });
  });
}

}  // namespace pyzsl::cpu
