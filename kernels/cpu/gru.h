// The GRU and its variants. A row of the reserve, with r and i in the order of the weights:
//
//   after forward    r     i     n      hfc    h₋
//   after backward   g_r   g_i   g_Wh   g_Rh   h₋
//
// With the reset gate before the product, g_Rh is g_Wh, and the fourth place keeps r·h₋. That form
// has no layer normalization.
#pragma once

#include "norm.h"

template <class T>
class Gru {
  const Layer& layer_;
  const Index cut_;  // The rows of the weight in `gates_`: all, where one product can serve them.
  const Packed<T> gates_, new_;
  const Norm<T> norm_;

  static Matrix<T> weight(const Layer& layer) {
    return dense<T>(layer.weight_hh, 3 * layer.hidden, layer.hidden);
  }

 public:
  static constexpr Index kGates = 3;

  Gru(const Threads& threads, const Layer& layer, bool forward)
      : layer_(layer),
        cut_((forward && layer.reset_after ? 3 : 2) * layer.hidden),
        gates_(pack(threads, layer, weight(layer).row_range(0, cut_), forward)),
        new_(pack(threads, layer, weight(layer).row_range(cut_, 3 * layer.hidden - cut_), forward)),
        norm_(layer.norm_hh, layer.bias_hh, 3 * layer.hidden) {}

  void forward(const Step<T>& step) const {
    const Index n = layer_.hidden, reset = layer_.update_first * n, update = n - reset;
    const bool after = layer_.reset_after, flip = layer_.flip_z;
    const Activation *own = layer_.activations, of_reset = own[0], of_update = own[1], of_new = own[2];
    const Matrix<T> bias = repeated<T>(norm_ ? nullptr : layer_.bias_hh, 3 * n);
    const Matrix<T> input = step.mask.data ? step.reserve.column_range(layer_.at_masked, n) : step.h;
    if (step.mask.data) apply_mask(input, step.mask, step.h, false);
    gates_.multiply(step.scratch.column_range(0, cut_), input, bias);
    for (Index row = 0; norm_ && row < step.h.rows; row++)
      norm_.forward(step.scratch[row], step.reserve[row] + layer_.at_norm_hh);
    for_each_place<T>(step.h.rows, n, PLACE {
      T *kept = step.reserve[row], *term = step.scratch[row];
      const auto r = of_reset(at(kept + reset) + at(term + reset));
      const auto i = of_update(at(kept + update) + at(term + update));
      at.set(kept + 3 * n, after ? at(term + 2 * n) : r * at(input[row]));
      at.set(kept + reset, r), at.set(kept + update, i);
    });
    if (!after) {
      new_.multiply(step.scratch.column_range(2 * n, n), step.reserve.column_range(3 * n, n),
                    bias.column_range(2 * n, n));
    }
    for_each_place<T>(step.h.rows, n, PLACE {
      T *kept = step.reserve[row], *term = step.scratch[row] + 2 * n, *h = step.h[row];
      const auto i = at(kept + update), before = at(h);
      const auto fresh = of_new(at(kept + 2 * n) + (after ? at(kept + reset) * at(term) : at(term)));
      const auto next = flip ? before + i * (fresh - before) : fresh + i * (before - fresh);
      at.set(kept + 2 * n, fresh), at.set(kept + 4 * n, before);
      at.set(h, next), at.set(step.y[row], next);
    });
  }

  void backward(const Step<T>& step) const {
    const Index n = layer_.hidden, reset = layer_.update_first * n, update = n - reset;
    const bool after = layer_.reset_after, flip = layer_.flip_z;
    const Activation *own = layer_.activations, of_reset = own[0], of_update = own[1], of_new = own[2];
    for_each_place<T>(step.h.rows, n, PLACE {
      T *kept = step.reserve[row], *carry = step.h[row], *dy = step.y.row_range(row, 1).data;
      const auto r = at(kept + reset), i = at(kept + update), fresh = at(kept + 2 * n), term = at(kept + 3 * n);
      const auto dh = at(carry) + at.or_zero(dy), di = dh * (at(kept + 4 * n) - fresh);
      const auto gated = dh * i, rest = dh * (1 - i), g_new = of_new.backward(fresh, flip ? gated : rest);
      at.set(kept + update, of_update.backward(i, flip ? -di : di));
      at.set(kept + 2 * n, g_new), at.set(carry, flip ? rest : gated);
      if (after) at.set(kept + reset, of_reset.backward(r, g_new * term)), at.set(kept + 3 * n, g_new * r);
    });
    // The gradient that returns through the products goes straight into the carry, unless masked.
    const bool masked = step.mask.data;
    const Matrix<T> back = masked ? step.scratch.column_range(n, n) : step.h;
    const Matrix<T> g = step.reserve.column_range(norm_ ? layer_.at_g_hh : 0, 3 * n);
    for (Index row = 0; norm_ && row < step.h.rows; row++) {
      T* const kept = step.reserve[row];
      FOR_LANES(at, 2 * n) at.set(g[row], at(kept));
      FOR_LANES(at, n) at.set(g[row] + 2 * n, at(kept + 3 * n));
      norm_.backward(g[row], kept + layer_.at_norm_hh);
    }
    if (after) {
      const Matrix<T> g_new = step.reserve.column_range(norm_ ? layer_.at_g_hh + 2 * n : 3 * n, n);
      new_.multiply(back, g_new, masked ? Matrix<T>{} : back);
    } else {
      new_.multiply(step.scratch.column_range(0, n), step.reserve.column_range(2 * n, n));
      for (Index row = 0; row < step.h.rows; row++) {
        T *kept = step.reserve[row], *term = step.scratch[row], *carry = masked ? nullptr : back[row];
        FOR_LANES(at, n) {
          const auto r = at(kept + reset);
          at.set(kept + reset, of_reset.backward(r, at(term) * at(kept + input_place(layer_))));
          at.set(back[row], at.or_zero(carry) + at(term) * r);
        }
      }
    }
    gates_.multiply(back, g.column_range(0, 2 * n), back);
    if (masked) apply_mask(step.h, step.mask, back, true);
  }

  // Where a row has the input of the recurrent products.
  static Index input_place(const Layer& layer) {
    return layer.at_masked ? layer.at_masked : 4 * layer.hidden;
  }

  static void gradients(const Threads& threads, const Layer& layer, Matrix<T> reserve) {
    const Index n = layer.hidden, after = layer.reset_after;
    const Matrix<T> input = reserve.column_range(input_place(layer), n);
    if (layer.norm_hh) {
      weight_gradients(threads, reserve.column_range(layer.at_g_hh, 3 * n), input,
                       layer.d_weight_hh, nullptr);
      column_sums(threads, reserve, layer.at_norm_hh, 3 * n, layer.d_norm_hh);
    }
    void* const d_weight = layer.norm_hh ? nullptr : layer.d_weight_hh;
    weight_gradients(threads, reserve.column_range(0, 2 * n), input, d_weight, layer.d_bias_hh);
    weight_gradients(threads, reserve.column_range((2 + after) * n, n),
                     after ? input : reserve.column_range(3 * n, n), d_weight, layer.d_bias_hh, 2 * n);
  }
};
