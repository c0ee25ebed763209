// Second moments: a factor's sums, their running average, and the norm of the gradients.
// `_moments.py` has the twins.
#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "../records.h"
#include "product.h"

namespace {

constexpr Index kChunk = 128;  // Rows that are copied and multiplied at once.

// One matrix's rows as its factor sees them.
template <class T>
class Source {
  const Rows<T>& rows_;
  const T* const data_;
  std::vector<T> scales_;

  const T* row(Index i) const { return data_ + (rows_.chosen ? rows_.chosen[i] : i) * rows_.down; }

  T length(Index i) const {
    Vector<T> sum{};
    for (Index j = 0; j < rows_.width; j += kLanes<T>) {
      const Vector<T> values = flushed(i, j);
      sum += values * values;
    }
    return std::sqrt(total(sum) + T(rows_.bias));
  }

  INLINE Vector<T> flushed(Index i, Index j) const {
    const Vector<T> values = load(row(i) + j, rows_.width - j);
    return absolute(values) <= std::sqrt(std::numeric_limits<T>::min()) ? Vector<T>{} : values;
  }

 public:
  Source(const Rows<T>& rows, Index matrix)
      : rows_(rows),
        data_(rows.data + matrix * rows.across),
        scales_(rows.count, T(std::sqrt(rows.weight))) {
    if (!rows.wild) return;
    std::vector<T> lengths(rows.count), positive;
    for (Index i = 0; i < rows.count; i++)
      if ((lengths[i] = length(i)) > 0) positive.push_back(lengths[i]);
    if (positive.empty()) return;
    const auto usual = positive.begin() + (positive.size() - 1) / 2;
    std::nth_element(positive.begin(), usual, positive.end());
    for (Index i = 0; i < rows.count; i++)
      if (lengths[i] > T(rows.wild) * *usual) scales_[i] *= *usual / lengths[i];
  }

  INLINE Vector<T> values(Index i, Index j) const { return scales_[i] * flushed(i, j); }
  T bias(Index i) const { return scales_[i]; }
};

template <class T>
void add_dense(const Threads& threads, const Rows<T>& rows, const Source<T>& source, T* sums) {
  const Index size = rows.width + rows.bias;
  const Buffer<T> buffer(least(kChunk, rows.count) * size);
  const Matrix<T> square = dense<T>(sums, size, size);
  for (Index first = 0; first < rows.count; first += kChunk) {
    const Matrix<T> chunk = dense<T>(buffer.data(), least(kChunk, rows.count - first), size);
    for (Index i = 0; i < chunk.rows; i++) {
      for (Index j = 0; j < rows.width; j += kLanes<T>)
        store(chunk[i] + j, source.values(first + i, j), rows.width - j);
      if (rows.bias) chunk[i][rows.width] = source.bias(first + i);
    }
    Packed<T>(threads, chunk).add_lower_square(threads, square);
  }
  mirror_lower(square);
}

template <class T>
void add_diagonal(const Threads& threads, const Rows<T>& rows, const Source<T>& source, T* sums) {
  const Index vectors = ceil_div(rows.width, kLanes<T>);
  const Index tasks = threads.tasks(vectors, 4 * rows.count * rows.width);
  parallel(threads, tasks, [&](Index task) {
    const Index first = vectors * task / tasks, end = vectors * (task + 1) / tasks;
    for (Index i = 0; i < rows.count; i++) {
      for (Index j = first * kLanes<T>; j < end * kLanes<T>; j += kLanes<T>) {
        const Vector<T> values = source.values(i, j);
        store(sums + j, load(sums + j, rows.width - j) + values * values, rows.width - j);
      }
    }
  });
  for (Index i = 0; rows.bias && i < rows.count; i++)
    sums[rows.width] += source.bias(i) * source.bias(i);
}

template <class T>
void add_absolute(const Rows<T>& rows, const Source<T>& source, T* sums) {
  const T weight = T(std::sqrt(rows.weight));  // The source's values carry the other half.
  for (Index i = 0; i < rows.count; i++) {
    for (Index j = 0; j < rows.width; j += kLanes<T>) {
      const Vector<T> sizes = weight * absolute(source.values(i, j));
      store(sums + j, load(sums + j, rows.width - j) + sizes, rows.width - j);
    }
    if (rows.bias) sums[rows.width] += weight * source.bias(i);
  }
}

template <class T>
void add(const Threads& threads, const void* record) {
  const Rows<T>& rows = *static_cast<const Rows<T>*>(record);
  const Index size = rows.width + rows.bias, values = rows.is_dense ? size * size : size;
  for (Index matrix = 0; matrix < rows.matrices; matrix++) {
    const Source<T> source(rows, matrix);
    T* const sums = rows.sums + matrix * values;
    (rows.is_dense ? add_dense<T> : add_diagonal<T>)(threads, rows, source, sums);
    if (rows.absolute) add_absolute(rows, source, rows.absolute + matrix * size);
  }
}

template <class T>
void blend(const Threads& threads, void* averages, const void* sums, const void* levels,
           const void* rates, double divisor, Index matrices, Index values) {
  const Index tasks = threads.tasks(matrices, 4 * matrices * values);
  parallel(threads, tasks, [&](Index task) {
    for (Index k = matrices * task / tasks; k < matrices * (task + 1) / tasks; k++) {
      T* const average = static_cast<T*>(averages) + k * values;
      const T* const sum = static_cast<const T*>(sums) + k * values;
      const T rate = static_cast<const T*>(rates)[k];
      const T by = T(divisor) * (levels ? static_cast<const T*>(levels)[k] : 1);
      for (Index j = 0; rate > 0 && j < values; j += kLanes<T>) {
        const Vector<T> estimate = stream(sum + j, values - j) / by;
        const Vector<T> old = stream(average + j, values - j);
        const auto is_finite = absolute(estimate) <= std::numeric_limits<T>::max();
        store(average + j, (1 - rate) * old + rate * (is_finite ? estimate : Vector<T>{}), values - j);
      }
    }
  });
}

template <class T>
double norm(const Threads& threads, const Index* arrays, Index count) {
  constexpr Index kPiece = 1 << 16, lanes = kLanes<T>;
  std::vector<Matrix<T>> pieces;
  for (Index i = 0; i < count; i++)
    for (Index first = 0, size = arrays[count + i]; first < size; first += kPiece)
      pieces.push_back(dense<T>((T*)arrays[i] + first, 1, least(kPiece, size - first)));
  std::vector<T> squares(pieces.size());
  const Index size = squares.size(), tasks = threads.tasks(size - count, size * kPiece);
  parallel(threads, tasks, [&](Index task) {
    for (Index i = size * task / tasks; i < size * (task + 1) / tasks; i++) {
      Vector<T> sum{};
      for (Index j = 0; j < pieces[i].columns; j += lanes) {
        const Vector<T> values = stream(pieces[i].data + j, pieces[i].columns - j);
        sum += values * values;
      }
      squares[i] = total(sum);
    }
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), T(0)));
}

}  // namespace

// Each function returns nonzero if memory ran out.

// Adds the moments of a `Rows` to its sums.
EXPORT int kfac_add_moments(const Threads* threads, int is_double, const void* rows) try {
  (is_double ? add<double> : add<float>)(*threads, rows);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

// Moves each average at its rate towards its sums over `divisor`, and over its level if it has one.
EXPORT int kfac_blend(const Threads* threads, int is_double, void* averages, const void* sums,
                      const void* levels, const void* rates, double divisor, Index matrices,
                      Index values) {
  (is_double ? blend<double> : blend<float>)(*threads, averages, sums, levels, rates, divisor,
                                             matrices, values);
  return 0;
}

// Stores the norm of `count` arrays together. `arrays` has their addresses, and then their sizes.
EXPORT int kfac_norm(const Threads* threads, int is_double, const Index* arrays, Index count,
                     double* result) try {
  *result = (is_double ? norm<double> : norm<float>)(*threads, arrays, count);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
