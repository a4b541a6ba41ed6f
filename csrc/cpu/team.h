#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace pyzsl::cpu {

// Multiply-adds below which waking another thread costs more than it saves.
constexpr int64_t kLeastTaskWork = 1 << 20;

// The threads of one call. They take tasks as they come free, so a task's result must not depend
// on which thread runs it.
class Team {
 public:
  // The calling thread runs `poll` several times a second. It ends the call by throwing.
  explicit Team(int threads, std::function<void()> poll = [] {});

  int size() const { return size_; }

  // Runs body(task, thread) for every task.
  void run(int64_t tasks, const std::function<void(int64_t, int)>& body);

 private:
  void poll_if_due();

  int size_;
  std::function<void()> poll_;
  std::chrono::steady_clock::time_point last_poll_;
};

}  // namespace pyzsl::cpu
