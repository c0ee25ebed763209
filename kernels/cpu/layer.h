// One direction of one recurrent layer, as the caller describes it. `layer.py` mirrors `Layer`.
#pragma once

#include "product.h"

enum Kind : Index { kRnn, kGru, kLstm };

struct Activation {
  enum : Index { kSigmoid, kHardSigmoid, kTanh, kRelu, kLeakyRelu, kNone } name;
  double slope;

  template <class V>
  INLINE V operator()(V x) const {
    if (name == kSigmoid) return sigmoid(x);
    if (name == kTanh) return hyperbolic_tangent(x);
    if (name == kHardSigmoid) return clamp(x * Scalar<V>(slope) + Scalar<V>(0.5), 0, 1);
    if (name == kRelu) return x < 0 ? V{} : x;
    return name == kNone ? x : x > 0 ? x : x * Scalar<V>(slope);
  }

  // The gradient at the input, from the output `y` and the gradient there.
  template <class V>
  INLINE V backward(V y, V dy) const {
    if (name == kSigmoid) return dy * (y * (1 - y));
    if (name == kTanh) return dy * (1 - y * y);
    if (name == kHardSigmoid) return y <= 0 ? V{} : y >= 1 ? V{} : dy * Scalar<V>(slope);
    if (name == kRelu) return y <= 0 ? V{} : dy;
    return name == kNone ? dy : y > 0 ? dy : dy * Scalar<V>(slope);
  }
};

// Arrays are contiguous. Those of a weight that is absent, or a gradient not wanted, are null.
struct Layer {
  Kind kind;
  Activation activations[3];  // An RNN's one, or a GRU's reset, update and new gate.
  Index reset_after, update_first, flip_z;
  Index reverse, input, hidden;
  Index state;  // The width of h, which an LSTM's projection makes less than `hidden`.
  Index kept;   // The width of a row of the reserve.
  // Where a row of the reserve has what only some layers need. `layer.py` describes those parts.
  // One that is absent is at 0.
  Index at_masked, at_norm_ih, at_norm_hh, at_g_hh, at_norm_c, at_g_c;

  // From here on, the fields change from call to call.
  Index steps, rows;
  Index keeps;  // Whether the reserve has a place for every row, or for one time step's only.
  const Index* sizes;  // The number of live sequences at each time step.
  // Forward writes the outputs to `y`, and turns the initial states in `h` and `c` into the final
  // ones. Backward reads the outputs' gradients, if any, and turns the final states' gradients into
  // the initial states'.
  void *reserve, *y, *x, *h, *c;
  void *weight_ih, *weight_hh, *bias_ih, *bias_hh, *weight_hr;
  void *norm_ih, *norm_hh, *norm_c, *bias_c, *mask;
  void *dx, *d_weight_ih, *d_weight_hh, *d_bias_ih, *d_bias_hh, *d_weight_hr;
  void *d_norm_ih, *d_norm_hh, *d_norm_c, *d_bias_c, *d_mask;  // The last is never written.

  // Whether its rows repay a copy of the weights in the best order for products.
  bool packs() const { return rows > 24; }
};

// One thread's sequences at one time step: their rows of each array of `Layer`.
template <class T>
struct Step {
  Matrix<T> reserve, y, h, c, mask;
  Matrix<T> scratch;  // As wide as all gates.
};

// The values at one place of a row: a vector's worth, or what is left of the row.
template <class T>
struct Lanes {
  Index first, count;

  INLINE Vector<T> operator()(const T* row) const { return load(row + first, count); }
  INLINE Vector<T> or_zero(const T* row) const { return row ? (*this)(row) : Vector<T>{}; }
  INLINE void set(T* row, Vector<T> values) const { store(row + first, values, count); }
};

#define FOR_LANES(at, width) \
  for (Lanes<T> at{0, width}; at.count > 0; at.first += kLanes<T>, at.count -= kLanes<T>)

// Calls `body(row, at)` for all lanes of some rows. Their short ends come last: a store of one spans
// a whole vector, and a load that soon meets that span has to wait.
template <class T, class Body>
INLINE void for_each_place(Index rows, Index width, const Body& body) {
  const Index rest = width % kLanes<T>, whole = width - rest;
  for (Index row = 0; row < rows; row++)
    for (Index first = 0; first < whole; first += kLanes<T>) body(row, Lanes<T>{first, kLanes<T>});
  for (Index row = 0; rest > 0 && row < rows; row++) body(row, Lanes<T>{whole, rest});
}

#define PLACE [=](Index row, Lanes<T> at) __attribute__((always_inline))

// The gradients of a matrix and of its bias, from the gradients `g` at its output and its input.
template <class T>
void weight_gradients(const Threads& threads, Matrix<T> g, Matrix<T> input, void* weight,
                      void* bias, Index first_row = 0) {
  T* const sums = bias ? static_cast<T*>(bias) + first_row : nullptr;
  if (weight) {
    const Matrix<T> all = dense<T>(weight, first_row + g.columns, input.columns);
    multiply(threads, all.row_range(first_row, g.columns), g.transposed(), input, {}, sums);
  } else if (sums) {
    T one = 1;
    multiply(threads, dense<T>(sums, g.columns, 1), g.transposed(), Matrix<T>{&one, g.rows, 1, 0});
  }
}

// The gradient of a vector, whose rows' terms are `width` columns of the reserve from `first` on.
template <class T>
void column_sums(const Threads& threads, Matrix<T> reserve, Index first, Index width, void* sums) {
  weight_gradients(threads, reserve.column_range(first, width), {}, nullptr, sums);
}

// to = mask · from, or with `add` to += mask · from.
template <class T>
void apply_mask(Matrix<T> to, Matrix<T> mask, Matrix<T> from, bool add) {
  for (Index row = 0; row < to.rows; row++) {
    const T* const before = add ? to[row] : nullptr;
    FOR_LANES(at, to.columns) at.set(to[row], at.or_zero(before) + at(mask[row]) * at(from[row]));
  }
}

// A matrix of weights, packed for `input weightᵀ` in forward or for `g weight` in backward.
template <class T>
Packed<T> pack(const Threads& threads, const Layer& layer, Matrix<T> weight, bool forward) {
  return {threads, forward ? weight.transposed() : weight, layer.packs()};
}
