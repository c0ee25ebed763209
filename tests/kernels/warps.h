// Runs a CUDA kernel on the host, a warp at a time. Each lane is a fiber, which runs until it meets
// the others at a `__syncwarp` or a shuffle. Build it with -O0, so that each call has a frame.
#include <math.h>
#include <stdint.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define WARP 32

struct { unsigned int x; } blockIdx, blockDim, threadIdx, gridDim;

// A kernel with fewer arguments ignores the rest.
typedef void (*Kernel)(long, long, long, long, long, long, long, long, long, long, long);

static struct {
  ucontext_t context;
  char stack[1 << 16];
  void* first_frame;
  uintptr_t place;  // A hash of the calls that led to where it waits, or 0 once it has ended.
  double offered[2];
  int shuffles;
} lanes[WARP];
static ucontext_t scheduler;
static Kernel kernel;
static const long* arguments;

static void __syncwarp() {
  auto& lane = lanes[threadIdx.x % WARP];
  lane.place = 1;
  for (void** frame = (void**)__builtin_frame_address(0); frame != lane.first_frame; frame = (void**)*frame)
    lane.place = lane.place * 1000003 + (uintptr_t)frame[1];
  swapcontext(&lane.context, &scheduler);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  const int own = threadIdx.x % WARP, turn = lanes[own].shuffles++ % 2;
  lanes[own].offered[turn] = value;
  __syncwarp();
  return T(lanes[own ^ distance].offered[turn]);
}

static void run_lane() {
  auto& lane = lanes[threadIdx.x % WARP];
  lane.first_frame = __builtin_frame_address(0);
  const long* a = arguments;
  kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
  lane.place = 0;
}

// Returns 1 if the lanes of a warp stop at different places.
extern "C" int run_warps(Kernel chosen, const long* given, int blocks, int threads, int backwards) {
  kernel = chosen, arguments = given, gridDim.x = blocks, blockDim.x = threads;
  const int warps = blocks * threads / WARP;
  for (int count = 0; count < warps; count++) {
    const int first = (backwards ? warps - 1 - count : count) * WARP;
    for (auto& lane : lanes) {
      getcontext(&lane.context);
      lane.context.uc_stack.ss_sp = lane.stack, lane.context.uc_stack.ss_size = sizeof lane.stack;
      lane.context.uc_link = &scheduler, lane.shuffles = 0;
      makecontext(&lane.context, run_lane, 0);
    }
    do {
      for (int i = 0; i < WARP; i++) {
        const int own = backwards ? WARP - 1 - i : i;
        blockIdx.x = first / threads, threadIdx.x = first % threads + own;
        swapcontext(&scheduler, &lanes[own].context);
      }
      for (auto& lane : lanes)
        if (lane.place != lanes[0].place) return 1;
    } while (lanes[0].place);
  }
  return 0;
}
