// pyzsl._C. Python allocates every output; see pyzsl/_C.pyi for the arguments.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.h"
#include "cpu/ops.h"
#include "cpu/search.h"
#include "cuda/bindings.h"
#include "exit.h"
#include "tensor.h"

namespace py = pybind11;

namespace pyzsl {
namespace {

using namespace cpu;

bool on_main_thread() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  return main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

// Runs without the GIL, and stops with the exception of any Python signal handler.
template <class Call>
void run(int threads, Call call) {
  const bool polls = on_main_thread();
  const py::gil_scoped_release release;
  Team team(threads, [polls] {
    // Only the main thread handles signals. A daemon thread that asked for the GIL while Python
    // shuts down would be ended in the middle of its team's work.
    if (!polls) return;
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  });
  call(team);
}

std::span<Word> words_of(py::handle packed) {
  const auto words = optional_view<Word>(packed, "packed", 1, kAny);
  return {words.data, static_cast<size_t>(words.columns)};
}

Slots slots_of(py::handle candidates, int64_t samples, int64_t classes) {
  if (candidates.is_none()) return {samples, classes};
  const auto view = Tensor(candidates, "candidates", samples, kAny).view<const int64_t>();
  for (int64_t sample = 0; sample < samples; ++sample) {
    if (std::any_of(view[sample], view[sample] + view.columns,
                    [&](int64_t klass) { return klass >= classes; })) {
      throw py::index_error("candidates is out of range");
    }
  }
  return {samples, view.columns, view};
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

Ranking ranking_of(py::handle logits, py::handle classes, py::handle normalizer, int64_t samples) {
  const auto best = Tensor(logits, "best_logits", 2 * samples, kAny).view<float>();
  if (best.columns < 1) throw py::value_error("k is below 1");
  const auto parts = optional_view<float>(normalizer, "normalizer", 2, samples);
  return {best,
          Tensor(classes, "best_classes", best.rows, best.columns).view<int64_t>(),
          {parts[0], parts[1]}};
}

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

Search search_of(py::handle source) {
  const auto field = [&](const char* name, int64_t rows, int64_t columns) {
    return Tensor(source.attr(name), name, rows, columns);
  };
  Search s{};
  s.class_hidden = field("class_hidden", kAny, kAny).matrix();
  s.x = field("x", kAny, kAny).view<const float>();
  const int64_t samples = s.x.rows, classes = s.class_hidden.rows;
  s.sample_hidden = field("sample_hidden", samples, s.class_hidden.columns).view<const float>();
  s.seen = field("seen", 1, classes).view<const uint8_t>().data;
  s.present = optional_view<const uint8_t>(source.attr("present"), "present", 1, classes).data;
  s.first = slots_of(source.attr("first"), samples, source.attr("first").is_none() ? 0 : classes);
  s.rest = slots_of(source.attr("rest"), samples, classes);
  s.floor = optional_view<const float>(source.attr("floor"), "floor", 2, samples);
  s.activation = activation_named(source.attr("activation").cast<std::string>());
  s.negative_slope = source.attr("negative_slope").cast<float>();
  s.scale = source.attr("scale").cast<float>();
  return s;
}

void bind_search(py::module_& m) {
  using Name = const std::string&;

  m.def("panels_size", [](Name set, Name precision, int64_t outputs, int64_t hidden) {
    return Panels(search_kernels_for(set, precision), outputs, hidden).size();
  });

  m.def("pack_panels", [](Name set, Name precision, py::handle weight, py::handle bias,
                          py::handle out, int threads) {
    const auto rows = Tensor(weight, "weight", kAny, kAny).view<const float>();
    const Panels panels(search_kernels_for(set, precision), rows.rows, rows.columns);
    const float* biases = vector_of<const float>(bias, "bias", rows.rows);
    Word* words = vector_of<Word>(out, "out", panels.size());
    run(threads, [&](Team& team) { panels.pack(rows, biases, words, team); });
  });

  m.def("search", [](Name set, Name precision, py::handle packed, py::handle source,
                     py::handle best_logits, py::handle best_classes, int threads) {
    Search s = search_of(source);
    const Panels panels(search_kernels_for(set, precision), s.x.columns, s.class_hidden.columns);
    s.packed = vector_of<const Word>(packed, "packed", panels.size());
    const Ranking ranking = ranking_of(best_logits, best_classes, py::none(), s.x.rows);
    run(threads, [&](Team& team) { search(s, panels, ranking, team); });
  });
}

}  // namespace
}  // namespace pyzsl

PYBIND11_MODULE(_C, m) {
  pyzsl::park_threads_at_exit();
  pyzsl::bind_search(m);
  m.def("instruction_sets", pyzsl::cpu::instruction_sets);
  m.def("instruction_set", pyzsl::cpu::instruction_set);
  m.def("set_instruction_set", pyzsl::cpu::set_instruction_set);
  pyzsl::bind_operations(m);
#ifdef PYZSL_WITH_CUDA
  pyzsl::cuda::bind(m.def_submodule("cuda"));
#endif
}
