// The LSTM. A row of the reserve, whose last two places exist only with a projection, h = P m:
//
//   after forward    i     f     n     o     c₋   h₋   m   unused
//   after backward   g_i   g_f   g_n   g_o   c₋   h₋   m   dh
//
// With a mask, h₋ is the masked state.
#pragma once

#include "norm.h"

template <class T>
class Lstm {
  const Layer& layer_;
  const Packed<T> weight_, projection_;
  const Norm<T> norm_, cell_norm_;

 public:
  static constexpr Index kGates = 4;

  Lstm(const Threads& threads, const Layer& layer, bool forward)
      : layer_(layer),
        weight_(pack(threads, layer, dense<T>(layer.weight_hh, 4 * layer.hidden, layer.state), forward)),
        projection_(pack(threads, layer, dense<T>(layer.weight_hr, layer.state, layer.hidden), forward)),
        norm_(layer.norm_hh, layer.bias_hh, 4 * layer.hidden),
        cell_norm_(layer.norm_c, layer.bias_c, layer.hidden) {}

  void forward(const Step<T>& step) const {
    const Index n = layer_.hidden, p = layer_.state;
    const Matrix<T> m = layer_.weight_hr ? step.reserve.column_range(5 * n + p, n) : step.y;
    const Matrix<T> input = step.mask.data ? step.reserve.column_range(5 * n, p) : step.h;
    if (step.mask.data) apply_mask(input, step.mask, step.h, false);
    weight_.multiply(step.scratch, input, repeated<T>(norm_ ? nullptr : layer_.bias_hh, 4 * n));
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *term = step.scratch[row], *c = step.c[row], *out = m[row];
      if (norm_) norm_.forward(term, kept + layer_.at_norm_hh);
      FOR_LANES(at, n) {
        const auto i = sigmoid(at(kept) + at(term)), f = sigmoid(at(kept + n) + at(term + n));
        const auto fresh = hyperbolic_tangent(at(kept + 2 * n) + at(term + 2 * n));
        const auto o = sigmoid(at(kept + 3 * n) + at(term + 3 * n)), before = at(c);
        at.set(kept, i), at.set(kept + n, f), at.set(kept + 2 * n, fresh), at.set(kept + 3 * n, o);
        at.set(kept + 4 * n, before), at.set(c, f * before + i * fresh);
      }
      if (cell_norm_) {
        FOR_LANES(at, n) at.set(term, at(c));
        cell_norm_.forward(c = term, kept + layer_.at_norm_c);
      }
      FOR_LANES(at, n) at.set(out, at(kept + 3 * n) * hyperbolic_tangent(at(c)));
    }
    if (layer_.weight_hr) projection_.multiply(step.y, m);
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *h = step.h[row], *y = step.y[row];
      FOR_LANES(at, p) at.set(kept + 5 * n, at(input[row])), at.set(h, at(y));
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
      if (cell_norm_) backward_output(kept, from, step.scratch[row] + n, carry);
      FOR_LANES(at, n) {
        const auto i = at(kept), f = at(kept + n), fresh = at(kept + 2 * n);
        const auto before = at(kept + 4 * n);
        auto dc = at(carry);
        if (!cell_norm_) dc += backward_output(at, kept, at(from), f * before + i * fresh);
        at.set(kept, dc * fresh * (i * (1 - i)));
        at.set(kept + n, dc * before * (f * (1 - f)));
        at.set(kept + 2 * n, dc * i * (1 - fresh * fresh));
        at.set(carry, dc * f);
      }
      if (!norm_) continue;
      FOR_LANES(at, 4 * n) at.set(kept + layer_.at_g_hh, at(kept));
      norm_.backward(kept + layer_.at_g_hh, kept + layer_.at_norm_hh);
    }
    weight_.multiply(step.h, step.reserve.column_range(layer_.at_g_hh, 4 * n));
    if (step.mask.data) apply_mask(step.h, step.mask, step.h, false);
  }

  // Leaves the output gate's gradient, and returns that of the value which is squashed.
  INLINE Vector<T> backward_output(Lanes<T> at, T* kept, Vector<T> d, Vector<T> value) const {
    T* const gate = kept + 3 * layer_.hidden;
    const auto o = at(gate), squashed = hyperbolic_tangent(value);
    at.set(gate, d * squashed * (o * (1 - o)));
    return d * o * (1 - squashed * squashed);
  }

  // The same for a whole row through the cell's norm, whose gradient is added to `carry`.
  void backward_output(T* kept, const T* from, T* scratch, T* carry) const {
    T* const normalized = kept + layer_.at_norm_c;
    FOR_LANES(at, layer_.hidden) {
      const auto value = at(normalized) * at(cell_norm_.gain) + at.or_zero(cell_norm_.bias);
      const auto d = backward_output(at, kept, at(from), value);
      at.set(kept + layer_.at_g_c, d), at.set(scratch, d);
    }
    cell_norm_.backward(scratch, normalized);
    FOR_LANES(at, layer_.hidden) at.set(carry, at(carry) + at(scratch));
  }

  static void gradients(const Threads& threads, const Layer& layer, Matrix<T> reserve) {
    const Index n = layer.hidden, p = layer.state;
    weight_gradients(threads, reserve.column_range(layer.at_g_hh, 4 * n), reserve.column_range(5 * n, p),
                     layer.d_weight_hh, layer.norm_hh ? nullptr : layer.d_bias_hh);
    if (layer.norm_hh) column_sums(threads, reserve, 0, 4 * n, layer.d_bias_hh);
    column_sums(threads, reserve, layer.at_norm_hh, 4 * n, layer.d_norm_hh);
    column_sums(threads, reserve, layer.at_norm_c, n, layer.d_norm_c);
    column_sums(threads, reserve, layer.at_g_c, n, layer.d_bias_c);
    if (layer.d_weight_hr) {
      weight_gradients(threads, reserve.column_range(6 * n + p, p),
                       reserve.column_range(5 * n + p, n), layer.d_weight_hr, nullptr);
    }
  }
};
