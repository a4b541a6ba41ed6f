// A GPU that is as unkind as CUDA's rules allow, so that a mistake gives a wrong answer every time.
//
// - A thread runs alone until it meets its warp, and a warp until it meets its block. The order of
//   both is reversed in every other block.
// - An asynchronous copy ruins its destination at once, and arrives only when it is waited for.
// - Shared memory starts as NaN.
// - An access must be aligned, and lie in shared memory or within a row of an allowed tensor.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>
#include <vector>

namespace machine {

struct Rows {
  uintptr_t first, count, stride, bytes;
};

// The global memory of the launches that follow.
void allow(std::vector<Rows> tensors);

// One at a time. Throws if a thread fails.
void launch(int blocks, int threads, size_t shared_bytes, std::function<void()> kernel);

// The rest is for kernels to call.
[[noreturn]] void fail(const char* fault);
int thread_index();
int block_index();
void* shared_memory();
void check_access(const void* address, size_t bytes);
void sync_block();
void copy_async(void* to, const void* from);
void commit_copies();
void wait_copies(size_t pending);
void meet_warp(void* state, void (*instruction)(void* const* states));

// Waits for the warp, runs `Instruction` once on all its 32 states, and returns this thread's.
template <class State, class Instruction>
State across_warp(State state, Instruction) {
  meet_warp(&state, [](void* const* states) {
    State* typed[32];
    for (int lane = 0; lane < 32; ++lane) typed[lane] = static_cast<State*>(states[lane]);
    Instruction{}(typed);
  });
  return state;
}

}  // namespace machine
