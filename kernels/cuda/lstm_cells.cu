// An LSTM's cell before each row. A thread takes one unit of one sequence through all time steps.
extern "C" __global__ void lstm_cells(
    const real_t* terms,    // [rows][4][hidden]: the pre-activations of i, f, n and o
    const real_t* initial,  // [batch][hidden]
    const index_t* steps,   // [count][2]: the first row and the width, in the order of forward
    real_t* c_prev,         // [rows][hidden]
    index_t count, index_t batch, index_t hidden) {
  FOR_EACH_INDEX(k, batch * hidden) {
    const index_t sequence = k / hidden, unit = k % hidden;
    real_t c = initial[k];
    for (index_t step = 0; step < count; step++) {
      if (sequence >= steps[2 * step + 1]) continue;
      const index_t row = steps[2 * step] + sequence;
      const real_t* own = terms + row * 4 * hidden + unit;
      c_prev[row * hidden + unit] = c;
      c = c / (1 + exp(-own[hidden])) + tanh(own[2 * hidden]) / (1 + exp(-own[0]));
    }
  }
}
