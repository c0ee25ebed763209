// Second moments: a factor's sums, their running average, and the norm of the gradients.
// `_moments.py` and `_averages.py` have the twins.
#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "product.h"

namespace {

#define FUNCTION INLINE
#define EACH(i, n) for (Index i = 0; i < (n); i++)
#define LEADER true
#include "../fold.h"

constexpr Index kChunk = 128;  // Rows that are copied and multiplied at once.

template <class T>
INLINE const T* row_of(const Rows<T>& rows, Index matrix, Index i) {
  return rows.data + matrix * rows.across + (rows.chosen ? rows.chosen[i] : i) * rows.down;
}

// One matrix's rows as its factor sees them.
template <class T>
class Source {
  const Rows<T>& rows_;
  const Index matrix_;
  std::vector<T> scales_;

  T length(Index i) const {
    Vector<T> sum{};
    for (Index j = 0; j < rows_.width; j += kLanes<T>) {
      const Vector<T> values = flushed(i, j);
      sum += values * values;
    }
    return std::sqrt(total(sum) + T(rows_.bias));
  }

  INLINE Vector<T> flushed(Index i, Index j) const {
    const Vector<T> values = load(row_of(rows_, matrix_, i) + j, rows_.width - j);
    return absolute(values) <= std::sqrt(std::numeric_limits<T>::min()) ? Vector<T>{} : values;
  }

 public:
  Source(const Rows<T>& rows, Index matrix)
      : rows_(rows), matrix_(matrix), scales_(rows.count, T(std::sqrt(rows.weight))) {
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
bool is_zero(const Rows<T>& rows, Index i) {
  for (Index matrix = 0; matrix < rows.matrices; matrix++) {
    const T* const row = row_of(rows, matrix, i);
    if (std::any_of(row, row + rows.width, [](T value) { return value != 0; })) return false;
  }
  return true;
}

template <class T>
void add(const Threads& threads, const void* table, Index count) {
  for (const Rows<T>* rows = static_cast<const Rows<T>*>(table); count--; rows++) {
    const Index size = rows->width + rows->bias, values = rows->is_dense ? size * size : size;
    for (Index matrix = 0; matrix < rows->matrices; matrix++) {
      const Source<T> source(*rows, matrix);
      T* const sums = rows->sums + matrix * values;
      (rows->is_dense ? add_dense<T> : add_diagonal<T>)(threads, *rows, source, sums);
      if (rows->absolute) add_absolute(*rows, source, rows->absolute + matrix * size);
    }
    Index used = 0;
    for (Index i = 0; rows->nonzero && i < rows->count; i++) used += !is_zero(*rows, i);
    if (used) *rows->nonzero += T(rows->weight * used);
  }
}

template <class T>
void traces(const void* table, Index count) {
  for (const Fold<T>* fold = static_cast<const Fold<T>*>(table); count--; fold++)
    EACH(k, fold->matrices) fold->traces[k] = trace_of(*fold, fold->sums, k);
}

template <class T>
void blend(const Threads& threads, const void* table, Index count, const void* live) {
  if (live && *static_cast<const T*>(live) == 0) return;
  const Fold<T>* const folds = static_cast<const Fold<T>*>(table);
  EACH(place, count) EACH(k, folds[place].matrices) forget_if_wild(folds[place], k);
  EACH(place, count) {
    const Fold<T>& fold = folds[place];
    const Index values = values_of(fold);
    parallel(threads.sharing(fold.matrices, 4 * fold.matrices * values), fold.matrices, [&](Index k) {
      const Blend<T> blended(fold, k);
      if (!(blended.rate > 0)) return;
      T* const average = fold.average + k * values;
      const T* const sums = fold.sums + k * values;
      _Pragma("omp simd") for (Index j = 0; j < values; j++) average[j] = blended(average[j], sums[j]);
      fold.seen[k] = true;
    });
  }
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

// Adds the moments of each of `count` `Rows` to its sums.
EXPORT int kfac_add_rows(const Threads* threads, int is_double, const void* table, Index count,
                         const void*) try {
  (is_double ? add<double> : add<float>)(*threads, table, count);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}

// Stores the traces of each of `count` `Fold`.
EXPORT int kfac_traces(const Threads*, int is_double, const void* table, Index count, const void*) {
  (is_double ? traces<double> : traces<float>)(table, count);
  return 0;
}

// Moves their averages, unless `live` points at a zero.
EXPORT int kfac_blend(const Threads* threads, int is_double, const void* table, Index count,
                      const void* live) {
  (is_double ? blend<double> : blend<float>)(*threads, table, count, live);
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
