// The LSTM. A row of the reserve, whose last two places exist only with a projection, h = P m:
//
//   after forward    i     f     n     o     c₋   h₋   m   unused
//   after backward   g_i   g_f   g_n   g_o   c₋   h₋   m   dh
#pragma once

#include "layer.h"

template <class T>
class Lstm {
  const Layer& layer_;
  const Packed<T> weight_, projection_;

 public:
  static constexpr Index kGates = 4;

  Lstm(const Threads& threads, const Layer& layer, bool forward)
      : layer_(layer),
        weight_(pack(threads, dense<T>(layer.weight_hh, 4 * layer.hidden, layer.state), forward)),
        projection_(pack(threads, dense<T>(layer.weight_hr, layer.state, layer.hidden), forward)) {}

  void forward(const Step<T>& step) const {
    const Index n = layer_.hidden, p = layer_.state;
    const Matrix<T> m = layer_.weight_hr ? step.reserve.column_range(5 * n + p, n) : step.y;
    weight_.multiply(step.scratch, step.h, repeated<T>(layer_.bias_hh, 4 * n));
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *term = step.scratch[row], *c = step.c[row], *out = m[row];
      FOR_LANES(at, n) {
        const auto i = sigmoid(at(kept) + at(term)), f = sigmoid(at(kept + n) + at(term + n));
        const auto fresh = hyperbolic_tangent(at(kept + 2 * n) + at(term + 2 * n));
        const auto o = sigmoid(at(kept + 3 * n) + at(term + 3 * n)), before = at(c);
        at.set(kept, i), at.set(kept + n, f), at.set(kept + 2 * n, fresh), at.set(kept + 3 * n, o);
        at.set(kept + 4 * n, before), at.set(c, f * before + i * fresh);
      }
      FOR_LANES(at, n) at.set(out, at(kept + 3 * n) * hyperbolic_tangent(at(c)));
    }
    if (layer_.weight_hr) projection_.multiply(step.y, m);
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *h = step.h[row], *y = step.y[row];
      FOR_LANES(at, p) at.set(kept + 5 * n, at(h)), at.set(h, at(y));
    }
  }

  void backward(const Step<T>& step) const {
    const Index n = layer_.hidden, p = layer_.state;
    const Matrix<T> dh = layer_.weight_hr ? step.reserve.column_range(6 * n + p, p) : step.h;
    const Matrix<T> dm = layer_.weight_hr ? step.scratch.column_range(0, n) : dh;
    for (Index row = 0; row < step.h.rows; row++) {
      T *total = dh[row], *carry = step.h[row], *dy = step.y.row_range(row, 1).data;
      FOR_LANES(at, p) at.set(total, at(carry) + at.or_zero(dy));
    }
    if (layer_.weight_hr) projection_.multiply(dm, dh);
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *carry = step.c[row], *from = dm[row];
      FOR_LANES(at, n) {
        const auto i = at(kept), f = at(kept + n), fresh = at(kept + 2 * n), o = at(kept + 3 * n);
        const auto before = at(kept + 4 * n), squashed = hyperbolic_tangent(f * before + i * fresh);
        const auto d = at(from), dc = at(carry) + d * o * (1 - squashed * squashed);
        at.set(kept, dc * fresh * (i * (1 - i)));
        at.set(kept + n, dc * before * (f * (1 - f)));
        at.set(kept + 2 * n, dc * i * (1 - fresh * fresh));
        at.set(kept + 3 * n, d * squashed * (o * (1 - o)));
        at.set(carry, dc * f);
      }
    }
    weight_.multiply(step.h, step.reserve.column_range(0, 4 * n));
  }

  static void gradients(const Threads& threads, const Layer& layer, Matrix<T> reserve) {
    const Index n = layer.hidden, p = layer.state;
    weight_gradients(threads, reserve.column_range(0, 4 * n), reserve.column_range(5 * n, p),
                     layer.d_weight_hh, layer.d_bias_hh);
    if (layer.d_weight_hr) {
      weight_gradients(threads, reserve.column_range(6 * n + p, p),
                       reserve.column_range(5 * n + p, n), layer.d_weight_hr, nullptr);
    }
  }
};
