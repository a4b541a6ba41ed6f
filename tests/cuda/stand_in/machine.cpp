// Threads are fibers. They start with makecontext, and switch with _longjmp, which unlike
// swapcontext makes no system call.
#undef _FORTIFY_SOURCE  // it takes a jump to another stack for a mistake
#include "machine.h"

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <stdexcept>
#include <string>

namespace machine {
namespace {

constexpr int kWarp = 32, kMostThreads = 256;

struct Copy {
  void* to;
  const void* from;
  size_t group;
};

// Why a thread has stopped: for one of these two, or for a warp's instruction.
using Stop = void (*)(void* const*);
void at_barrier(void* const*) { fail("a barrier is no instruction"); }
void at_exit(void* const*) { fail("an exit is no instruction"); }

struct Thread {
  jmp_buf place;
  bool started = false;
  Stop stop;
  std::vector<Copy> copies;
  size_t groups;
  alignas(64) char stack[1 << 16];
};

Thread threads[kMostThreads];
void* states[kMostThreads];
jmp_buf scheduler, abort_launch;
const char* fault;
int thread, block;
std::function<void()> kernel;
std::vector<Rows> tensors;
alignas(128) char shared[99 * 1024];
size_t shared_size;

[[gnu::noinline]] void stop(Stop why) {
  threads[thread].stop = why;
  if (!_setjmp(threads[thread].place)) _longjmp(scheduler, 1);
}

void thread_main() {
  for (;;) {
    threads[thread].groups = 0;
    threads[thread].copies.clear();
    kernel();
    if (!threads[thread].copies.empty()) fail("a thread left a copy in flight");
    stop(at_exit);
  }
}

[[gnu::noinline]] void resume(int index) {
  thread = index;
  if (_setjmp(scheduler)) return;
  Thread& next = threads[thread];
  if (next.started) _longjmp(next.place, 1);
  next.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = next.stack;
  start.uc_stack.ss_size = sizeof next.stack;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

int in_order(int place, int count) { return block % 2 ? count - 1 - place : place; }

Stop run_warp(int first) {
  for (;;) {
    for (int lane = 0; lane < kWarp; ++lane) resume(first + in_order(lane, kWarp));
    const Stop why = threads[first].stop;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (threads[first + lane].stop != why) fail("the threads of a warp diverged");
    }
    if (why == at_barrier || why == at_exit) return why;
    why(states + first);
  }
}

void run_block(int warps) {
  memset(shared, 0xff, shared_size);
  for (int left = 0; left < warps;) {
    for (int warp = 0; warp < warps; ++warp) {
      left += run_warp(kWarp * in_order(warp, warps)) == at_exit;
    }
    if (left > 0 && left < warps) fail("only some warps reached a barrier");
  }
}

bool is_shared(const void* address, size_t bytes) {
  const uintptr_t offset = uintptr_t(address) - uintptr_t(shared);
  return offset < shared_size && offset + bytes <= shared_size;
}

}  // namespace

void allow(std::vector<Rows> allowed) { tensors = std::move(allowed); }

void launch(int blocks, int count, size_t shared_bytes, std::function<void()> body) {
  if (count % kWarp || count > kMostThreads || shared_bytes > sizeof shared) {
    throw std::runtime_error("the block is too large");
  }
  kernel = std::move(body);
  shared_size = shared_bytes;
  if (_setjmp(abort_launch)) {
    for (Thread& each : threads) each.started = false;
    throw std::runtime_error(fault + (" in block " + std::to_string(block)));
  }
  for (block = 0; block < blocks; ++block) run_block(count / kWarp);
}

void fail(const char* what) {
  fault = what;
  _longjmp(abort_launch, 1);
}

int thread_index() { return thread; }
int block_index() { return block; }
void* shared_memory() { return shared; }

void check_access(const void* address, size_t bytes) {
  if (uintptr_t(address) & (bytes - 1)) fail("a misaligned access");
  if (is_shared(address, bytes)) return;
  for (const Rows& rows : tensors) {
    const uintptr_t offset = uintptr_t(address) - rows.first;
    if (offset >= (rows.count - 1) * rows.stride + rows.bytes) continue;
    if ((rows.stride >= rows.bytes ? offset % rows.stride : 0) + bytes <= rows.bytes) return;
  }
  fail("an access out of bounds");
}

void sync_block() { stop(at_barrier); }

void meet_warp(void* state, Stop instruction) {
  states[thread] = state;
  stop(instruction);
}

void copy_async(void* to, const void* from) {
  check_access(to, 16);
  check_access(from, 16);
  if (!is_shared(to, 16) || is_shared(from, 16)) fail("a copy that is not from global to shared");
  memset(to, 0xff, 16);
  threads[thread].copies.push_back({to, from, threads[thread].groups});
}

void commit_copies() { ++threads[thread].groups; }

void wait_copies(size_t pending) {
  std::erase_if(threads[thread].copies, [&](const Copy& copy) {
    const bool due = copy.group + pending < threads[thread].groups;
    if (due) memcpy(copy.to, copy.from, 16);
    return due;
  });
}

}  // namespace machine
