// The right-hand side is cut into slabs of kDepth rows, and each slab into contiguous panels a few
// vectors wide. A tile of the result stays in registers while one panel passes.
#include "product.h"

#include <array>

namespace {

constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kDepth = 256, kBlockRows = 192;
template <class T>
constexpr Index kPanel = kTileVectors * kLanes<T>;
template <class T>
constexpr Index kBlockColumns = 2048 / sizeof(T);

template <class T>
constexpr Index padded(Index columns) {
  return ceil_div(columns, kLanes<T>) * kLanes<T>;
}

template <class T>
struct Tile {
  Matrix<T> a, c, plus;
  const T* panel;
  Index panel_down;
  std::uintptr_t ahead;  // Memory that a later tile will need.
};

template <class T, int kRows, int kVectors>
void multiply_tile(const Tile<T>& tile, Index row) {
  constexpr Index lanes = kLanes<T>;
  const Index down = tile.a.down, across = tile.a.across;
  const Index panel_down = tile.panel_down, end = tile.a.columns * panel_down;
  const T *a = tile.a[row], *b = tile.panel;
  std::uintptr_t ahead = tile.ahead;
  Vector<T> sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; i++) {
    UNROLL for (int j = 0; j < kVectors; j++) {
      sums[i][j] = Vector<T>{};
      __builtin_prefetch(tile.c[row + i] + j * lanes, 1);
    }
  }
  for (Index k = 0, at = 0; at != end; at += panel_down, k += across, ahead += kVectorBytes) {
    Vector<T> right[kVectors];
    UNROLL for (int j = 0; j < kVectors; j++) right[j] = load(b + at + j * lanes);
    __builtin_prefetch((const void*)ahead, 0, 2);
    UNROLL for (int i = 0; i < kRows; i++) {
      const Vector<T> left = splat((a + i * down)[k]);
      UNROLL for (int j = 0; j < kVectors; j++) sums[i][j] += left * right[j];
    }
  }
  const Index last = tile.c.columns - (kVectors - 1) * lanes;
  const Matrix<T> c = tile.c, plus = tile.plus;
  UNROLL for (int i = 0; i < kRows; i++) {
    UNROLL for (int j = 0; j < kVectors; j++) {
      const Index count = j == kVectors - 1 ? last : lanes;
      if (plus.data) sums[i][j] += load(plus[row + i] + j * lanes, count);
      store(c[row + i] + j * lanes, sums[i][j], count);
    }
  }
}

template <class T, std::size_t... kShape>
constexpr auto tile_table(std::index_sequence<kShape...>) {
  return std::array{multiply_tile<T, kShape % kTileRows + 1, kShape / kTileRows + 1>...};
}

// c = a slab + plus, for at most kDepth columns of `a`. With a stride `down`, the slab is a plain
// matrix of whole vectors.
template <class T>
void multiply_slab(Matrix<T> c, Matrix<T> a, const T* slab, Matrix<T> plus, Index down = 0) {
  static constexpr auto tiles = tile_table<T>(std::make_index_sequence<kTileRows * kTileVectors>());
  // Tiles of nearly equal height: a last one of a single row would run at a fraction of the speed.
  const Index count = ceil_div(c.rows, kTileRows), height = c.rows / count, taller = c.rows % count;
  Tile<T> tile{a, c, plus, nullptr, 0, 0};
  for (Index column = 0; column < c.columns; column += kPanel<T>) {
    const Index width = least(kPanel<T>, c.columns - column), vectors = ceil_div(width, kLanes<T>);
    tile.c.data = c.data + column, tile.c.columns = width;
    if (plus.data) tile.plus.data = plus.data + column;
    tile.panel = slab + column * (down ? 1 : a.columns);
    tile.panel_down = down ? down : vectors * kLanes<T>;
    for (Index i = 0, row = 0; i < count; i++) {
      const Index rows = height + (i < taller);
      // The first tiles each fetch a part of the next panel.
      const Index part = vectors + least(i, kTileVectors - 1);
      tile.ahead = (std::uintptr_t)tile.panel + part * a.columns * kVectorBytes;
      tiles[(vectors - 1) * kTileRows + rows - 1](tile, row);
      row += rows;
    }
  }
}

// Reads as `load` does, on a walk down rows that lie too far apart for the processor to follow.
template <class T>
INLINE Vector<T> load_column(const T* from, Index down, Index count = kLanes<T>) {
  __builtin_prefetch((const void*)((std::uintptr_t)from + 8 * down * sizeof(T)));
  return load(from, count);
}

template <class T>
void pack_slab(T* slab, Matrix<T> b) {
  constexpr Index lanes = kLanes<T>;
  const auto place = [&](Index row, Index column) {
    const Index first = column / kPanel<T> * kPanel<T>;
    return slab + first * b.rows + row * padded<T>(least(kPanel<T>, b.columns - first)) + column -
           first;
  };
  if (b.across == 1) {
    const Index whole = b.columns / kPanel<T> * kPanel<T>, rest = b.columns - whole;
    for (Index row = 0; row < b.rows; row++) {
      const T* const from = b[row];
      for (Index column = 0; column < whole; column += kPanel<T>) {
        T* const to = slab + column * b.rows + row * kPanel<T>;
        UNROLL for (Index j = 0; j < kPanel<T>; j += lanes)
          store(to + j, load_column(from + column + j, b.down));
      }
      T* const to = slab + whole * b.rows + row * padded<T>(rest);
      for (Index j = 0; j < rest; j += lanes)
        store(to + j, load_column(from + whole + j, b.down, rest - j));
    }
    return;
  }
  for (Index column = 0; column < b.columns; column += lanes) {
    for (Index row = 0; row < b.rows; row += lanes) {
      Vector<T> square[lanes];
      UNROLL for (Index i = 0; i < lanes; i++) {
        const bool inside = column + i < b.columns;
        square[i] = inside ? load(b[row] + (column + i) * b.across, b.rows - row) : Vector<T>{};
      }
      transpose(square);
      UNROLL for (Index i = 0; i < lanes; i++)
        if (row + i < b.rows) store(place(row + i, column), square[i]);
    }
  }
}

// Copies a transposed block, whose columns may lie a power of two apart and so share one set of
// the cache. Adds the sums of its rows to `sums`, or with `first` stores them.
template <class T>
Matrix<T> gather(T* to, Matrix<T> a, T* sums, bool first) {
  constexpr Index lanes = kLanes<T>, line = 64 / sizeof(T);
  const Index stride = (ceil_div(a.rows, line) | 1) * line;
  const Index whole = a.rows / lanes * lanes;
  for (Index k = 0; k < a.columns; k++) {
    const T* const from = a.data + k * a.across;
    T* const row = to + k * stride;
    for (Index i = 0; i < whole; i += lanes) store(row + i, load_column(from + i, a.across));
    if (whole < a.rows) store(row + whole, load_column(from + whole, a.across, a.rows - whole));
  }
  for (Index i = 0; sums && i < a.rows; i += lanes) {
    double totals[lanes] = {};  // Floats alone would round more than torch's sum of sums does.
    for (Index k = 0; k < a.columns; k += 4) {
      const auto term = [&](Index j) { return j < a.columns ? load(to + j * stride + i) : Vector<T>{}; };
      const Vector<T> part = (term(k) + term(k + 1)) + (term(k + 2) + term(k + 3));
      for (Index lane = 0; lane < lanes; lane++) totals[lane] += part[lane];
    }
    for (Index lane = 0; lane < least(lanes, a.rows - i); lane++)
      sums[i + lane] = T((first ? 0 : sums[i + lane]) + totals[lane]);
  }
  return {to, a.rows, a.columns, 1, stride};
}

struct alignas(64) Scratch {
  char slab[kDepth * 2048], block[kDepth * (kBlockRows + 16) * sizeof(double)];
};
thread_local Scratch scratch;

template <class T>
void multiply_here(Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> plus, T* sums) {
  T *const slab = (T*)scratch.slab, *const block = (T*)scratch.block;
  for (Index column = 0; column < c.columns; column += kBlockColumns<T>) {
    const Index width = least(kBlockColumns<T>, c.columns - column);
    for (Index k = 0; k == 0 || k < a.columns; k += kDepth) {
      const Index depth = least(kDepth, a.columns - k);
      pack_slab(slab, b.row_range(k, depth).column_range(column, width));
      for (Index row = 0; row < c.rows; row += kBlockRows) {
        const Index height = least(kBlockRows, c.rows - row);
        const auto part = [&](Matrix<T> m) {
          return m.row_range(row, height).column_range(column, width);
        };
        Matrix<T> left = a.row_range(row, height).column_range(k, depth);
        T* const wanted = sums && !column ? sums + row : nullptr;
        if (wanted || a.across != 1) left = gather(block, left, wanted, k == 0);
        multiply_slab(part(c), left, slab, part(k ? c : plus));
      }
    }
  }
}

constexpr int kDotRows = kRegisters == 32 ? 6 : 2, kDotColumns = 4;

// The sums of the lanes of four vectors.
template <class V>
INLINE auto totals(const V (&four)[kDotColumns]) {
  using T = Scalar<V>;
  constexpr int n = kLanes<T>;
  std::array<T, kDotColumns> sums{};
  if constexpr (n < kDotColumns) {
    UNROLL for (int j = 0; j < kDotColumns; j++) sums[j] = total(four[j]);
  } else {
    const auto fold = [](V a, V b) {
      return zip<0>(a, b, std::make_index_sequence<n>()) + zip<n / 2>(a, b, std::make_index_sequence<n>());
    };
    const V mixed = fold(fold(four[0], four[2]), fold(four[1], four[3]));
    typename VectorOf<T, sizeof sums>::type parts[n / kDotColumns];
    std::memcpy(parts, &mixed, sizeof mixed);
    UNROLL for (int i = 1; i < n / kDotColumns; i++) parts[0] += parts[i];
    std::memcpy(sums.data(), parts, sizeof sums);
  }
  return sums;
}

// Some rows of c = a wᵀ + plus, for at most four rows of `w`. Lanes run along the shared dimension.
template <class T, int kRows>
void dot_tile(const Matrix<T>& c, const Matrix<T>& a, const Matrix<T>& w, const Matrix<T>& plus,
              Index row) {
  const T* columns[kDotColumns];
  UNROLL for (int j = 0; j < kDotColumns; j++) columns[j] = w[least(j, w.rows - 1)];
  const T* const first = a[row];
  const Index down = a.down, depth = a.columns, next = kDotColumns * w.down * sizeof(T);
  Vector<T> sums[kRows][kDotColumns] = {};
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
    Vector<T> right[kDotColumns];
    UNROLL for (int j = 0; j < kDotColumns; j++) right[j] = load(columns[j] + k, count);
    UNROLL for (int j = 0; j < kDotColumns; j++)
      if (!row) __builtin_prefetch((const void*)((std::uintptr_t)(columns[j] + k) + next));
    UNROLL for (int i = 0; i < kRows; i++) {
      const Vector<T> left = load(first + i * down + k, count);
      UNROLL for (int j = 0; j < kDotColumns; j++) sums[i][j] += left * right[j];
    }
  };
  Index k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) add(k, kLanes<T>);
  if (k < depth) add(k, depth - k);
  UNROLL for (int i = 0; i < kRows; i++) {
    const auto own = totals(sums[i]);
    UNROLL for (int j = 0; j < kDotColumns; j++)
      if (j < w.rows) c[row + i][j] = own[j] + (plus.data ? plus[row + i][j] : 0);
  }
}

template <class T, std::size_t... kRows>
constexpr auto dot_table(std::index_sequence<kRows...>) {
  return std::array{dot_tile<T, kRows + 1>...};
}

// c = a b + plus, with no copy of `b`.
template <class T>
void multiply_in_place(Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> plus) {
  if (b.down == 1) {
    static constexpr auto tiles = dot_table<T>(std::make_index_sequence<kDotRows>());
    const Index count = ceil_div(c.rows, kDotRows);
    for (Index column = 0; column < c.columns; column += kDotColumns) {
      const Index width = least(kDotColumns, c.columns - column);
      const Matrix<T> to = c.column_range(column, width), more = plus.column_range(column, width);
      const Matrix<T> w = b.column_range(column, width).transposed();
      for (Index i = 0, row = 0, rows; i < count; i++, row += rows) {
        rows = c.rows / count + (i < c.rows % count);
        tiles[rows - 1](to, a, w, more, row);
      }
    }
    return;
  }
  // A few rows of `b` at a time, so that the processor sees each of them as a stream.
  constexpr Index kStreams = 32;
  const Index whole = c.columns / kLanes<T> * kLanes<T>, rest = c.columns - whole;
  for (Index k = 0; k < b.rows; k += kStreams) {
    multiply_slab(c.column_range(0, whole), a.column_range(k, least(kStreams, b.rows - k)), b[k],
                  (k ? c : plus).column_range(0, whole), b.down);
  }
  if (!rest) return;
  multiply_here<T>(c.column_range(whole, rest), a, b.column_range(whole, rest),
                   plus.column_range(whole, rest), nullptr);
}

}  // namespace

template <class T>
Packed<T>::Packed(const Threads& threads, Matrix<T> b, bool copy)
    : rows_(b.data && copy ? b.rows : 0),
      columns_(b.columns),
      panels_(rows_ * padded<T>(columns_)),
      in_place_(copy ? Matrix<T>{} : b) {
  const Index panels = ceil_div(columns_, kPanel<T>);
  const Index tasks = threads.tasks(panels, 16 * rows_ * columns_);
  parallel(threads, tasks, [&](Index task) {
    const Index first = panels * task / tasks * kPanel<T>;
    const Index width = least(columns_, panels * (task + 1) / tasks * kPanel<T>) - first;
    for (Index k = 0; k < rows_; k += kDepth) {
      const Index depth = least(kDepth, rows_ - k);
      pack_slab(panels_.data() + k * padded<T>(columns_) + first * depth,
                b.row_range(k, depth).column_range(first, width));
    }
  });
}

template <class T>
void Packed<T>::multiply(Matrix<T> c, Matrix<T> a, Matrix<T> plus) const {
  if (in_place_.data) return multiply_in_place(c, a, in_place_, plus);
  for (Index row = 0; row < c.rows; row += kBlockRows) {
    const Index height = least(kBlockRows, c.rows - row);
    for (Index k = 0; k < rows_; k += kDepth) {
      multiply_slab(c.row_range(row, height),
                    a.row_range(row, height).column_range(k, least(kDepth, rows_ - k)),
                    panels_.data() + k * padded<T>(columns_), (k ? c : plus).row_range(row, height));
    }
  }
}

template <class T>
void Packed<T>::add_lower_square(const Threads& team, Matrix<T> c) const {
  const Index panels = ceil_div(columns_, kPanel<T>);
  parallel(team.sharing(panels, rows_ * columns_ * columns_ / 2), panels, [&](Index task) {
    const Index first = (panels - 1 - task) * kPanel<T>, height = least(kPanel<T>, columns_ - first);
    const Matrix<T> strip = c.row_range(first, height).column_range(0, first + height);
    for (Index k = 0; k < rows_; k += kDepth) {
      T* const slab = panels_.data() + k * padded<T>(columns_);
      const Index depth = least(kDepth, rows_ - k);
      multiply_slab(strip, {slab + first * depth, height, depth, 1, padded<T>(height)}, slab, strip);
    }
  });
}

template <class T>
void multiply(const Threads& threads, Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> plus,
              T* sums) {
  const Index work = c.rows * padded<T>(c.columns) * a.columns;
  const Index tasks = threads.tasks(c.rows / (2 * kTileRows), work);
  parallel(threads, tasks, [&](Index task) {
    const Index first = c.rows * task / tasks, count = c.rows * (task + 1) / tasks - first;
    multiply_here(c.row_range(first, count), a.row_range(first, count), b,
                  plus.row_range(first, count), sums ? sums + first : nullptr);
  });
}

template class Packed<float>;
template class Packed<double>;
template void multiply(const Threads&, Matrix<float>, Matrix<float>, Matrix<float>, Matrix<float>,
                       float*);
template void multiply(const Threads&, Matrix<double>, Matrix<double>, Matrix<double>,
                       Matrix<double>, double*);
