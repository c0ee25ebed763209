// One stage of the update, with a warp for each item.
#ifndef WARP
#define WARP 32
#endif

#define FUNCTION __device__ inline
#define EACH(i, n) for (index_t i = threadIdx.x % WARP; i < (n); i += WARP)
#define LEADER (threadIdx.x % WARP == 0)

FUNCTION void converge() { __syncwarp(); }

FUNCTION real_t total(real_t part) {
  for (int lanes = WARP / 2; lanes; lanes /= 2) part += __shfl_xor_sync(0xffffffffu, part, lanes);
  return part;
}

FUNCTION real_t absolute(real_t x) { return fabs(x); }
FUNCTION real_t root(real_t x) { return sqrt(x); }

template <class T>
using Part = T;

struct At {
  index_t i;

  FUNCTION real_t operator()(const real_t* array) const { return array[i]; }
  FUNCTION void put(real_t* array, real_t part) const { array[i] = part; }
};

template <class T, class Body>
FUNCTION void each(index_t n, const Body& body) {
  EACH(i, n) body(At{i});
}

#include "step.h"

// `live` is null, or points at a zero if the step is to change nothing.
extern "C" __global__ void step(const Tables<real_t>* tables, const real_t* live, index_t stage) {
  if (live && *live == 0) return;
  FOR_EACH_INDEX(thread, count_items(*tables, stage) * WARP) {
    run_item(*tables, stage, thread / WARP);
  }
}
