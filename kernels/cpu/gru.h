// The GRU and its variants. A row of the reserve, with r and i in the order of the weights:
//
//   after forward    r     i     n      hfc    h₋
//   after backward   g_r   g_i   g_Wh   g_Rh   h₋
//
// With the reset gate before the product, g_Rh is g_Wh, and the fourth place keeps r·h₋.
#pragma once

#include "layer.h"

template <class T>
class Gru {
  const Layer& layer_;
  const Packed<T> gates_, new_;

  static Matrix<T> weight(const Layer& layer) {
    return dense<T>(layer.weight_hh, 3 * layer.hidden, layer.hidden);
  }

 public:
  static constexpr Index kGates = 3;

  Gru(const Threads& threads, const Layer& layer, bool forward)
      : layer_(layer),
        gates_(pack(threads, weight(layer).row_range(0, 2 * layer.hidden), forward)),
        new_(pack(threads, weight(layer).row_range(2 * layer.hidden, layer.hidden), forward)) {}

  void forward(const Step<T>& step) const {
    const Index n = layer_.hidden, reset = layer_.update_first * n, update = n - reset;
    const bool after = layer_.reset_after, flip = layer_.flip_z;
    const auto [of_reset, of_update, of_new] = layer_.activations;
    const Matrix<T> bias = repeated<T>(layer_.bias_hh, 3 * n);
    gates_.multiply(step.scratch.column_range(0, 2 * n), step.h, bias);
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *term = step.scratch[row], *h = step.h[row];
      FOR_LANES(at, n) {
        const auto r = of_reset(at(kept + reset) + at(term + reset));
        const auto i = of_update(at(kept + update) + at(term + update));
        at.set(kept + reset, r), at.set(kept + update, i);
        if (!after) at.set(kept + 3 * n, r * at(h));
      }
    }
    const Matrix<T> fourth = step.reserve.column_range(3 * n, n);
    const Matrix<T> hfc = after ? fourth : step.scratch.column_range(0, n);
    new_.multiply(hfc, after ? step.h : fourth, bias.column_range(2 * n, n));
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *term = hfc[row], *h = step.h[row], *y = step.y[row];
      FOR_LANES(at, n) {
        const auto i = at(kept + update), before = at(h);
        const auto fresh = of_new(at(kept + 2 * n) + (after ? at(kept + reset) * at(term) : at(term)));
        const auto next = flip ? before + i * (fresh - before) : fresh + i * (before - fresh);
        at.set(kept + 2 * n, fresh), at.set(kept + 4 * n, before);
        at.set(h, next), at.set(y, next);
      }
    }
  }

  void backward(const Step<T>& step) const {
    const Index n = layer_.hidden, reset = layer_.update_first * n, update = n - reset;
    const bool after = layer_.reset_after, flip = layer_.flip_z;
    const auto [of_reset, of_update, of_new] = layer_.activations;
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *carry = step.h[row], *dy = step.y.row_range(row, 1).data;
      FOR_LANES(at, n) {
        const auto dh = at(carry) + at.or_zero(dy), i = at(kept + update), fresh = at(kept + 2 * n);
        const auto gated = dh * i, rest = dh * (1 - i), di = dh * (at(kept + 4 * n) - fresh);
        const auto g_new = of_new.backward(fresh, flip ? gated : rest);
        at.set(kept + update, of_update.backward(i, flip ? -di : di));
        at.set(kept + 2 * n, g_new), at.set(carry, flip ? rest : gated);
        if (after) {
          const auto r = at(kept + reset);
          at.set(kept + reset, of_reset.backward(r, g_new * at(kept + 3 * n)));
          at.set(kept + 3 * n, g_new * r);
        }
      }
    }
    if (after) {
      new_.multiply(step.h, step.reserve.column_range(3 * n, n), step.h);
    } else {
      new_.multiply(step.scratch.column_range(0, n), step.reserve.column_range(2 * n, n));
      for (Index row = 0; row < step.h.rows; row++) {
        T *kept = step.reserve[row], *carry = step.h[row], *term = step.scratch[row];
        FOR_LANES(at, n) {
          const auto r = at(kept + reset);
          at.set(kept + reset, of_reset.backward(r, at(term) * at(kept + 4 * n)));
          at.set(carry, at(carry) + at(term) * r);
        }
      }
    }
    gates_.multiply(step.h, step.reserve.column_range(0, 2 * n), step.h);
  }

  static void gradients(const Threads& threads, const Layer& layer, Matrix<T> reserve) {
    const Index n = layer.hidden, after = layer.reset_after;
    weight_gradients(threads, reserve.column_range(0, 2 * n), reserve.column_range(4 * n, n),
                     layer.d_weight_hh, layer.d_bias_hh);
    weight_gradients(threads, reserve.column_range((2 + after) * n, n),
                     reserve.column_range((3 + after) * n, n), layer.d_weight_hh, layer.d_bias_hh,
                     2 * n);
  }
};
