// Layer normalization of one row.
#pragma once

#include "layer.h"

// What it keeps of a row is the normalized values, and then the factor that scaled them.
template <class T>
struct Norm {
  const T *gain, *bias;  // Null without a norm, and without a bias.
  Index width;

  Norm(void* gains, void* biases, Index count)
      : gain(static_cast<T*>(gains)), bias(static_cast<T*>(biases)), width(count) {}
  explicit operator bool() const { return gain; }

  // Works in place.
  void forward(T* values, T* kept) const {
    Vector<T> sum{}, square{};
    FOR_LANES(at, width) sum += at(values);
    const T mean = total(sum) / T(width);
    FOR_LANES(at, width) at.set(kept, at(values) - mean);
    FOR_LANES(at, width) square += at(kept) * at(kept);
    const T factor = kept[width] = 1 / std::sqrt(total(square) / T(width) + T(1e-5));
    FOR_LANES(at, width) {
      const auto normalized = at(kept) * factor;
      at.set(kept, normalized), at.set(values, normalized * at(gain) + at.or_zero(bias));
    }
  }

  // Turns the gradient at the output into that at the input, and `kept` into that of the gain.
  void backward(T* gradient, T* kept) const {
    Vector<T> sum{}, along{};
    FOR_LANES(at, width) {
      const auto d = at(gradient) * at(gain);
      sum += d, along += d * at(kept);
    }
    const T mean = total(sum) / T(width), slope = total(along) / T(width), factor = kept[width];
    FOR_LANES(at, width) {
      const auto d = at(gradient), normalized = at(kept);
      at.set(gradient, factor * (d * at(gain) - mean - slope * normalized));
      at.set(kept, d * normalized);
    }
  }
};
