// What the bindings of the CPU kernels share.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/ops.h"
#include "tensor.h"

namespace py = pybind11;

namespace pyzsl::cpu {

inline bool on_main_thread() {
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

inline Slots slots_of(py::handle candidates, int64_t samples, int64_t classes) {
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

inline Ranking ranking_of(py::handle logits, py::handle classes, py::handle normalizer,
                          int64_t samples) {
  const auto best = Tensor(logits, "best_logits", 2 * samples, kAny).view<float>();
  if (best.columns < 1) throw py::value_error("k is below 1");
  const auto parts = optional_view<float>(normalizer, "normalizer", 2, samples);
  return {best,
          Tensor(classes, "best_classes", best.rows, best.columns).view<int64_t>(),
          {parts[0], parts[1]}};
}

void bind_operations(py::module_& m);
void bind_prototypes(py::module_& m);
void bind_search(py::module_& m);
void bind_shortlist(py::module_& m);

}  // namespace pyzsl::cpu
