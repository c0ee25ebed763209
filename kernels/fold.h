// How one matrix of a step's sums enters its running average, on the CPU and in CUDA.
// `_averages.py` has the twin. The including file defines FUNCTION, EACH, LEADER and `total`, as
// `step.h` describes them.
#include "records.h"

template <class T>
FUNCTION long long values_of(const Fold<T>& fold) {
  return fold.is_dense ? fold.size * fold.size : fold.size;
}

template <class T>
FUNCTION T trace_of(const Fold<T>& fold, const T* stack, long long matrix) {
  const T* const own = stack + matrix * values_of(fold);
  double sum = 0;
  EACH(i, fold.size) sum += own[i * (fold.is_dense ? fold.size + 1 : 1)];
  return T(total(sum));
}

template <class T>
FUNCTION void forget_if_wild(const Fold<T>& fold, long long matrix) {
  if (!fold.limit) return;
  const bool is_wild = trace_of(fold, fold.average, matrix) > fold.limit * fold.traces[matrix];
  if (is_wild && LEADER) fold.seen[matrix] = fold.also_seen[matrix] = false;
}

template <class T>
struct Blend {
  T rate, divisor;  // With a rate of zero, the matrix stays as it is.

  FUNCTION Blend(const Fold<T>& fold, long long matrix) {
    const T level = fold.traces[matrix * fold.trace_stride] / fold.size;
    const double tiny = sizeof(T) == 4 ? 1.1754943508222875e-38 : 2.2250738585072014e-308;
    const bool is_valid = level - level == 0 && (!fold.is_relative || level > tiny);
    rate = T(is_valid * (1 - fold.decay * fold.seen[matrix]));
    divisor = T(fold.divisor) * (fold.is_relative ? level : 1);
  }

  FUNCTION T operator()(T old, T sum) const {
    const T estimate = sum / divisor;
    return (1 - rate) * old + rate * (estimate - estimate == 0 ? estimate : 0);
  }
};
