// The plain RNN. A row of the reserve:
//
//   after forward    h   h₋
//   after backward   g   h₋
#pragma once

#include "layer.h"

template <class T>
class Rnn {
  const Layer& layer_;
  const Packed<T> weight_;

 public:
  static constexpr Index kGates = 1;

  Rnn(const Threads& threads, const Layer& layer, bool forward)
      : layer_(layer),
        weight_(pack(threads, layer, dense<T>(layer.weight_hh, layer.hidden, layer.hidden), forward)) {}

  void forward(const Step<T>& step) const {
    const Index n = layer_.hidden;
    const Activation activation = layer_.activations[0];
    weight_.multiply(step.scratch, step.h, repeated<T>(layer_.bias_hh, n));
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *h = step.h[row], *y = step.y[row], *term = step.scratch[row];
      FOR_LANES(at, n) {
        const auto next = activation(at(kept) + at(term));
        at.set(kept + n, at(h));
        at.set(kept, next), at.set(h, next), at.set(y, next);
      }
    }
  }

  void backward(const Step<T>& step) const {
    const Index n = layer_.hidden;
    const Activation activation = layer_.activations[0];
    for (Index row = 0; row < step.h.rows; row++) {
      T *kept = step.reserve[row], *dh = step.h[row], *dy = step.y.row_range(row, 1).data;
      FOR_LANES(at, n) at.set(kept, activation.backward(at(kept), at(dh) + at.or_zero(dy)));
    }
    weight_.multiply(step.h, step.reserve.column_range(0, n));
  }

  static void gradients(const Threads& threads, const Layer& layer, Matrix<T> reserve) {
    const Index n = layer.hidden;
    weight_gradients(threads, reserve.column_range(0, n), reserve.column_range(n, n),
                     layer.d_weight_hh, layer.d_bias_hh);
  }
};
