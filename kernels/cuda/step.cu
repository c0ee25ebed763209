// One stage of the update, with a warp for each item.
#ifndef WARP
#define WARP 32
#endif

#define FUNCTION __device__ inline
#define EACH(i, n) _Pragma("unroll 1") for (index_t i = threadIdx.x % WARP; i < (n); i += WARP)
#define LEADER (threadIdx.x % WARP == 0)

FUNCTION void converge() { __syncwarp(); }

template <class T>
FUNCTION T total(T own) {
  for (int lanes = WARP / 2; lanes; lanes /= 2) own += __shfl_xor_sync(0xffffffffu, own, lanes);
  return own;
}

FUNCTION real_t highest(real_t own) {
  for (int lanes = WARP / 2; lanes; lanes /= 2) {
    const real_t other = __shfl_xor_sync(0xffffffffu, own, lanes);
    own = other > own ? other : own;
  }
  return own;
}

FUNCTION real_t absolute(real_t x) { return fabs(x); }
FUNCTION real_t root(real_t x) { return sqrt(x); }

template <class T>
using Lanes = T;

template <class Record>
using Held = const Record&;  // A copy would stay in registers.

struct At {
  index_t i;

  FUNCTION real_t operator()(const real_t* array) const { return array[i]; }
  FUNCTION void put(real_t* array, real_t value) const { array[i] = value; }
};

template <class T, class Body>
FUNCTION void each(index_t n, const Body& body) {
  EACH(i, n) body(At{i});
}

#include "step.h"

// `live` is null, or points at a zero if the step is to change nothing.
// In float32 three blocks fit a multiprocessor, with 80 registers for each thread.
extern "C" __global__ void __launch_bounds__(256, sizeof(real_t) == 4 ? 3 : 2)
    step(const Part<real_t>* parts, const Constants* constants, const real_t* live, index_t stage,
         const Item* items, index_t count) {
  if (live && *live == 0) return;
  FOR_EACH_INDEX(thread, count * WARP) {
    const Item item = items[thread / WARP];
    const Part<real_t>& part = parts[item.part];
    if (stage == kMeasure) measure(part, item);
    if (stage == kSettle) settle(part, *constants, item.gate);
    if (stage == kLookAhead) look_ahead(part, *constants, item);
    if (stage == kMeasureDirection) measure_direction(part, item);
    if (stage == kRescale) rescale(part, item.gate);
    if (stage == kApply) apply(part, *constants, item);
  }
}
