// One time step of an LSTM's gate gradients: rows first to first + width - 1.
// The gradient at m is `from`, plus what returns from later. That is in `carry_h`, but for the first
// `continued` sequences it is g R, from the rows of g that start at `later`. Given R, a unit is the
// work of a warp, which shares that product. Without it a unit is the work of a thread.
#ifndef WARP
#define WARP 32
#endif

__device__ inline real_t sigmoid(real_t x) { return 1 / (1 + exp(-x)); }

extern "C" __global__ void lstm_g(
    real_t* g,                // [rows][4][hidden]: pre-activations, which become their gradients
    real_t* m,                // [rows][hidden]: the cell before, which becomes o tanh(c)
    const real_t* from,       // [width][hidden]
    const real_t* carry_h,    // [batch][hidden], or null
    real_t* carry_c,          // [batch][hidden]
    const real_t* recurrent,  // [hidden][4 * hidden]: the transpose of R, or null
    index_t later, index_t continued, index_t first, index_t width, index_t hidden) {
  const index_t lanes = recurrent ? WARP : 1, gates = 4 * hidden;
  FOR_EACH_INDEX(thread, width * hidden * lanes) {
    const index_t k = thread / lanes, sequence = k / hidden, unit = k % hidden;
    real_t back = 0;
    if (sequence < continued) {
      const real_t *left = g + (later + sequence) * gates, *right = recurrent + unit * gates;
      for (index_t j = thread % WARP; j < gates; j += WARP) back += left[j] * right[j];
      for (int far = WARP / 2; far; far /= 2) back += __shfl_xor_sync(0xffffffffu, back, far);
    } else if (carry_h) {
      back = carry_h[k];
    }
    if (thread % lanes) continue;
    real_t* own = g + (first + sequence) * gates + unit;
    const real_t i = sigmoid(own[0]), f = sigmoid(own[hidden]), n = tanh(own[2 * hidden]);
    const real_t o = sigmoid(own[3 * hidden]), c_prev = m[first * hidden + k];
    const real_t squashed = tanh(f * c_prev + i * n), dm = from[k] + back;
    const real_t dc = carry_c[k] + dm * o * (1 - squashed * squashed);
    own[0] = dc * n * i * (1 - i);
    own[hidden] = dc * c_prev * f * (1 - f);
    own[2 * hidden] = dc * i * (1 - n * n);
    own[3 * hidden] = dm * squashed * o * (1 - o);
    m[first * hidden + k] = o * squashed;
    carry_c[k] = dc * f;
  }
}
