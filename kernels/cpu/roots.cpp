// Inverse roots of small symmetric matrices, by an eigendecomposition. LAPACK's spends most of its
// time outside the arithmetic at these sizes. `_curvature/roots.py` has the twin.
#include <algorithm>
#include <limits>
#include <vector>

#include "product.h"

namespace {

// These read and write whole vectors. Rows are padded, and a reflector has zeros past its end.
template <class T>
INLINE T dot(const T* a, const T* b, Index count) {
  Vector<T> sum{};
  for (Index j = 0; j < count; j += kLanes<T>) sum += load(a + j) * load(b + j);
  return total(sum);
}

template <class T>
INLINE void subtract(T* row, T times, const T* v, Index count) {
  for (Index j = 0; j < count; j += kLanes<T>) store(row + j, load(row + j) - times * load(v + j));
}

// Householder's reduction of `a` to the tridiagonal `z a zᵀ`, with `d` on its diagonal and `e`
// beside it. `z` and `w` start at zero. Row k of `a` becomes the v of a reflector I - v vᵀ.
template <class T>
void reduce(Matrix<T> a, Matrix<T> z, T* w, double* d, double* e) {
  const Index n = a.rows;
  for (Index k = n - 1; k >= 0; k--) {
    T* const v = a[k];
    d[k] = v[k];
    std::fill(v + k, v + a.down, 0);
    const double square = dot(v, v, k);
    if (square < std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon()) {
      std::fill(v, v + k, 0);
      continue;
    }
    e[k - 1] = -std::copysign(std::sqrt(square), v[k - 1]);
    const T unit = T(1 / std::sqrt(square - v[k - 1] * e[k - 1]));
    v[k - 1] -= T(e[k - 1]);
    for (Index j = 0; j < k; j += kLanes<T>) store(v + j, unit * load(v + j));
    for (Index i = 0; i < k; i++) w[i] = dot(a[i], v, k);
    subtract(w, dot(w, v, k) / 2, v, k);
    for (Index i = 0; i < k; i++) {
      const T left = v[i], right = w[i];
      for (Index j = 0; j < k; j += kLanes<T>)
        store(a[i] + j, load(a[i] + j) - left * load(w + j) - right * load(v + j));
    }
  }
  for (Index k = 0; k < n; k++) {
    for (Index i = 0; i < k; i++) w[i] = dot(z[i], a[k], k);
    for (Index i = 0; i < k; i++) subtract(z[i], w[i], a[k], k);
    z[k][k] = 1;
  }
}

// The QL iteration with Wilkinson's shift. It leaves the eigenvalues in `d` and their vectors in the
// rows of `z`, and tells whether it has converged.
template <class T>
bool diagonalize(Matrix<T> z, double* d, double* e) {
  constexpr double epsilon = std::numeric_limits<T>::epsilon() / 4;
  for (Index first = 0, n = z.rows, rounds = 30 * n; first < n;) {
    Index last = first;
    while (last < n - 1 && !(std::abs(e[last]) <= epsilon * (std::abs(d[last]) + std::abs(d[last + 1]) + epsilon)))
      last++;
    if (last == first) {
      first++;
      continue;
    }
    if (!rounds--) return false;
    const double gap = (d[first + 1] - d[first]) / (2 * e[first]);
    double g = d[last] - d[first] + e[first] / (gap + std::copysign(std::sqrt(gap * gap + 1), gap));
    double s = 1, c = 1, moved = 0;
    for (Index i = last - 1; i >= first; i--) {
      const double f = s * e[i], b = c * e[i], square = f * f + g * g;
      e[i + 1] = std::sqrt(square);
      const double inverse = e[i + 1] * (1 / square);  // The root and the division overlap.
      s = square > 0 ? f * inverse : 0, c = square > 0 ? g * inverse : 1;
      const double below = d[i + 1] - moved, r = (d[i] - below) * s + 2 * c * b;
      moved = s * r, d[i + 1] = below + moved, g = c * r - b;
      T *const upper = z[i], *const lower = z[i + 1];
      for (Index j = 0; j < n; j += kLanes<T>) {
        const Vector<T> x = load(upper + j), y = load(lower + j);
        store(upper + j, T(c) * x - T(s) * y), store(lower + j, T(s) * x + T(c) * y);
      }
    }
    d[first] -= moved, e[first] = g, e[last] = 0;
  }
  return true;
}

template <class T>
bool root_of(const T* matrix, double damping, Index n, double power, double knee, T* result) try {
  const Index down = ceil_div(n, kLanes<T>) * kLanes<T>;
  const Buffer<T> memory((2 * n + 1) * down);
  std::fill_n(memory.data(), (2 * n + 1) * down, 0);
  const Matrix<T> a{memory.data(), n, n, down}, z{a[n], n, n, down};
  double largest = damping;  // The unit of all that follows, so that no square leaves the range.
  for (Index i = 0; i < n; i++) largest = std::max(largest, std::abs(matrix[i * n + i]) + damping);
  for (Index i = 0; i < n; i++) {
    for (Index j = 0; j < n; j += kLanes<T>) store(a[i] + j, load(matrix + i * n + j, n - j) / T(largest));
    a[i][i] += T(damping / largest);
  }
  std::vector<double> d(n), e(n);
  reduce(a, z, z[n], d.data(), e.data());
  if (!diagonalize(z, d.data(), e.data())) return false;
  for (Index i = 0; i < n; i++) {
    const double value = std::max(d[i] * largest, damping);
    const T half = T(std::pow(knee ? value * (1 + value / knee) : value, -power / 2));
    for (Index j = 0; j < n; j += kLanes<T>) store(z[i] + j, half * load(z[i] + j));
  }
  const Threads alone{nullptr, 1};
  std::fill_n(result, n * n, 0);
  Packed<T>(alone, z).add_lower_square(alone, dense<T>(result, n, n));
  mirror_lower(dense<T>(result, n, n));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

template <class T>
void roots(const Threads& threads, const void* stack, const void* dampings, void* results,
           Index count, Index n, const double* form) {
  parallel(threads.sharing(count, 4 * count * n * n * n), count, [&](Index k) {
    T* const result = static_cast<T*>(results) + k * n * n;
    const T* const matrix = static_cast<const T*>(stack) + k * n * n;
    if (!root_of(matrix, static_cast<const T*>(dampings)[k], n, form[0], form[1], result))
      std::fill_n(result, n * n, std::numeric_limits<T>::quiet_NaN());
  });
}

}  // namespace

// Stores the roots of `count` matrices of `n` rows, or NaN for one that fails. `form` holds the power,
// and the knee or zero.
EXPORT int kfac_roots(const Threads* threads, int is_double, const void* stack, const void* dampings,
                      void* results, Index count, Index n, const double* form) {
  (is_double ? roots<double> : roots<float>)(*threads, stack, dampings, results, count, n, form);
  return 0;
}
