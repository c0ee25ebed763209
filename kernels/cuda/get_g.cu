// One time step of the gate gradients: rows first to first + width - 1.
// On entry carry is the gradient that reaches h from later steps. On exit it is dh * i, to which
// the caller adds [g_Rr g_Ri g_Rh] R.
extern "C" __global__ void get_g(
    const scalar_t* reset, const scalar_t* update, const scalar_t* fresh, const scalar_t* hfc,
    const scalar_t* h_prev, const scalar_t* dy,  // each [rows][hidden]
    real_t* carry,                               // [batch][hidden]
    real_t* g,                                   // [rows][4][hidden]: Wh, r, i, Rh
    index_t first, index_t width, index_t hidden) {
  FOR_EACH_INDEX(k, width * hidden) {
    const index_t at = first * hidden + k;
    const real_t r = widen(reset[at]), i = widen(update[at]), n = widen(fresh[at]);
    const real_t dh = widen(dy[at]) + carry[k];
    const real_t g_wh = dh * (1 - i) * (1 - n * n);
    real_t* unit = g + (at / hidden) * 4 * hidden + at % hidden;
    unit[0] = g_wh;
    unit[hidden] = g_wh * widen(hfc[at]) * r * (1 - r);
    unit[2 * hidden] = dh * (widen(h_prev[at]) - n) * i * (1 - i);
    unit[3 * hidden] = g_wh * r;
    carry[k] = dh * i;
  }
}
