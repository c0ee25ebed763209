// Work on torch's own threads. The library links no OpenMP runtime: the caller hands it the entry
// point of the one that torch has loaded.
#pragma once

#include <atomic>

#include "simd.h"

struct Threads {
  void (*start)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel, or null.
  Index count;
  Index in_bfloat16 = 0;  // Whether their products of floats may round each factor to 16 bits.

  // How many tasks to make of `parts` independent parts that take `work` multiplications in all.
  Index tasks(Index parts, Index work) const {
    constexpr Index kWorthAThread = 1 << 18;
    return most(1, least(start ? count : 1, least(parts, work / kWorthAThread)));
  }

  // These threads if such parts are worth sharing, and else the calling thread alone.
  Threads sharing(Index parts, Index work) const {
    return tasks(parts, work) > 1 ? *this : Threads{nullptr, 1, in_bfloat16};
  }
};

// Denormals count as zero while this lives: a gradient that vanishes through time would otherwise
// slow every product on some x86 cores.
class NoDenormals {
#if defined(__x86_64__)
  const unsigned before_ = _mm_getcsr();

 public:
  NoDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~NoDenormals() { _mm_setcsr(before_); }
#endif
};

// Calls `body(task)` for each task in [0, tasks). It must not throw.
template <class Body>
void parallel(const Threads& threads, Index tasks, const Body& body) {
  struct Queue {
    const Body& body;
    const Index tasks;
    std::atomic<Index> next;
  } queue{body, tasks, {0}};
  void (*const drain)(void*) = [](void* shared) {
    [[maybe_unused]] const NoDenormals scope;
    Queue& queue = *static_cast<Queue*>(shared);
    for (Index task; (task = queue.next++) < queue.tasks;) queue.body(task);
  };
  // Always the whole team: a smaller one makes the runtime end threads, and start them again later.
  if (tasks > 1 && threads.start) threads.start(drain, &queue, threads.count, 0);
  else drain(&queue);
}
