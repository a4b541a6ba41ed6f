#include "cpu/team.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace pyzsl::cpu {
namespace {

// Polling may wait 5 ms for Python's lock, so it is rare.
constexpr std::chrono::milliseconds kPollInterval{200};

}  // namespace

Team::Team(int threads, std::function<void()> poll)
    : size_(std::max(threads, 1)),
      poll_(std::move(poll)),
      last_poll_(std::chrono::steady_clock::now()) {}

void Team::poll_if_due() {
  if (std::chrono::steady_clock::now() - last_poll_ < kPollInterval) return;
  poll_();
  last_poll_ = std::chrono::steady_clock::now();
}

void Team::run(int64_t tasks, const std::function<void(int64_t, int)>& body) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&](int thread) {
    try {
      for (int64_t task; !failed && (task = next++) < tasks;) {
        body(task, thread);
        if (thread == 0) poll_if_due();
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (size_ == 1 || tasks <= 1) {
    work(0);
  } else {
    // Always the whole team: for a smaller one libgomp would end threads that torch then restarts.
#pragma omp parallel num_threads(size_)
    work(omp_get_thread_num());
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pyzsl::cpu
