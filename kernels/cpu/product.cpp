// The right-hand side is cut into slabs of kDepth rows, and each slab into contiguous panels a few
// vectors wide. A tile of the result stays in registers while one panel passes.
#include "product.h"

#include <array>

#include "pairs.h"

namespace {

constexpr bool kIsRoomy = kRegisters == 32;
constexpr int kTileRows = 8, kTileVectors = kIsRoomy ? 4 : 3;
constexpr Index kDepth = kIsRoomy ? 256 : 128, kBlockRows = 192;
// A tile's sums take up to three quarters of the registers.
constexpr int tile_rows(Index vectors) { return least(kTileRows, kRegisters * 3 / 4 / vectors); }
template <class T>
constexpr Index kPanel = kTileVectors * kLanes<T>;
template <class T>
constexpr Index kBlockColumns = 2048 / sizeof(T) / kPanel<T> * kPanel<T>;

template <class T>
constexpr Index padded(Index columns) {
  return ceil_div(columns, kLanes<T>) * kLanes<T>;
}

struct Upcoming {
  std::uintptr_t at, end;
};
thread_local Upcoming upcoming;

template <class T>
struct Tiles {  // c = a panel + plus.
  Matrix<T> a, c, plus;
  const T* panel;
  Index panel_down;
  Upcoming& next;
  bool is_large;  // Whether to fetch its own memory ahead, which only slows a small product.
};

// Computes `count` tiles, from `row` on.
template <class T, bool kPairs, int kRows, int kVectors>
void multiply_tiles(const Tiles<T>& tiles, Index row, Index count) {
  constexpr Index lanes = kLanes<T>;
  const Index down = tiles.a.down, across = tiles.a.across, depth = tiles.a.columns;
  const Index c_down = tiles.c.down, plus_down = tiles.plus.down, panel_down = tiles.panel_down;
  const Index last = tiles.c.columns - (kVectors - 1) * lanes;
  for (; count--; row += kRows) {
    const T *a = tiles.a[row], *b = tiles.panel, *const end = b + depth * panel_down;
    T* c = tiles.c[row];
    Vector<T> sums[kRows][kVectors];
    UNROLL for (int i = 0; i < kRows; i++) {
      UNROLL for (int j = 0; j < kVectors; j++) sums[i][j] = Vector<T>{};
    }
    const auto add = [&]() __attribute__((always_inline)) {
      Vector<T> right[kVectors];
      UNROLL for (int j = 0; j < kVectors; j++) right[j] = load(b + j * lanes);
      UNROLL for (int i = 0; i < kRows; i++) {
        const Vector<T> left = splat(a[i * down]);
        UNROLL for (int j = 0; j < kVectors; j++) sums[i][j] = add_product<kPairs>(sums[i][j], left, right[j]);
      }
      b += panel_down, a += across;
    };
    if (std::uintptr_t at = tiles.next.at; at < tiles.next.end) {
      UNROLL for (int i = 0; i < 12; i++, at += 64) __builtin_prefetch((const void*)at, 0, 2);
      tiles.next.at = at;
    }
    if (tiles.is_large) {
      UNROLL for (int i = 0; i < kRows; i++) {
        UNROLL for (int j = 0; j < kVectors; j++) __builtin_prefetch(c + i * c_down + j * lanes, 1);
      }
    }
    // The first tiles each fetch a part of the next panel.
    if (const Index part = row / kRows; tiles.is_large && part < kTileVectors) {
      auto ahead = (std::uintptr_t)b + (kVectors + part) * depth * kVectorBytes;
      while (b != end) __builtin_prefetch((const void*)ahead, 0, 2), add(), ahead += kVectorBytes;
    } else {
      _Pragma("GCC unroll 2") while (b != end) add();
    }
    const auto finish = [&](Index rest) __attribute__((always_inline)) {
      // All loads come first: one that reaches into a row just stored would have to wait.
      if (const T* plus = tiles.plus.row_range(row, kRows).data) {
        UNROLL for (int i = 0; i < kRows; i++, plus += plus_down) {
          UNROLL for (int j = 0; j < kVectors; j++)
            sums[i][j] += load(plus + j * lanes, j == kVectors - 1 ? rest : lanes);
        }
      }
      UNROLL for (int i = 0; i < kRows; i++, c += c_down) {
        UNROLL for (int j = 0; j < kVectors; j++)
          store(c + j * lanes, sums[i][j], j == kVectors - 1 ? rest : lanes);
      }
    };
    last >= lanes ? finish(lanes) : finish(last);
  }
}

template <class T, bool kPairs, std::size_t... kShape>
constexpr auto tile_table(std::index_sequence<kShape...>) {
  return std::array{multiply_tiles<T, kPairs, least(kShape % kTileRows + 1, tile_rows(kShape / kTileRows + 1)),
                                   kShape / kTileRows + 1>...};
}

// c = a slab + plus, for at most kDepth columns of `a`. With a stride `down`, the slab is a plain
// matrix of whole vectors.
template <bool kPairs = false, class T>
void multiply_slab(Matrix<T> c, Matrix<T> a, const T* slab, Matrix<T> plus, Index down = 0) {
  static constexpr auto table = tile_table<T, kPairs>(std::make_index_sequence<kTileRows * kTileVectors>());
  Tiles<T> tiles{a, c, plus, nullptr, 0, upcoming, c.columns >= kBlockColumns<T>};
  for (Index column = 0; column < c.columns; column += kPanel<T>) {
    const Index width = least(kPanel<T>, c.columns - column), vectors = ceil_div(width, kLanes<T>);
    tiles.c.data = c.data + column, tiles.c.columns = width;
    if (plus.data) tiles.plus.data = plus.data + column;
    tiles.panel = slab + column * (down ? 1 : a.columns);
    tiles.panel_down = down ? down : vectors * kLanes<T>;
    // Tiles of nearly equal height: a last one of a single row would run at a fraction of the speed.
    const int rows = c.rows, count = (rows - 1) / tile_rows(vectors) + 1;
    const int height = rows / count, taller = rows % count;
    const auto* const own = &table[(vectors - 1) * kTileRows + height - 1];
    if (taller) own[1](tiles, 0, taller);
    own[0](tiles, taller * (height + 1), count - taller);
  }
}

// Reads as `load_factors` does, on a walk down rows that lie too far apart for the processor to follow.
template <bool kPairs, class T>
INLINE Vector<T> load_column(const T* from, Index down, Index partner, Index count = kLanes<T>) {
  __builtin_prefetch((const void*)((std::uintptr_t)from + 8 * down * sizeof(T)));
  if (kPairs) __builtin_prefetch((const void*)((std::uintptr_t)from + (8 * down + partner) * sizeof(T)));
  return load_factors<kPairs>(from, partner, count);
}

// Calls `body(pairs, k, depth)` for each slab of a sum of `terms`. With `pairs`, which is a type, the
// slab holds the `depth` terms from `k` on, and as their partners the next as many.
template <class T, class Body>
void for_each_slab(Index terms, bool in_bfloat16, const Body& body) {
  Index k = 0;
  if constexpr (kCanPair<T>) {
    for (Index depth; in_bfloat16 && pairs_pay() && (depth = least(kDepth, (terms - k) / 2)); k += 2 * depth)
      body(std::true_type{}, k, depth);
  }
  for (; k == 0 || k < terms; k += kDepth) body(std::false_type{}, k, least(kDepth, terms - k));
}

template <bool kPairs, class T>
void pack_slab(T* slab, Matrix<T> b) {
  constexpr Index lanes = kLanes<T>;
  const Index partner = b.rows * b.down;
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
          store(to + j, load_column<kPairs>(from + column + j, b.down, partner));
      }
      T* const to = slab + whole * b.rows + row * padded<T>(rest);
      for (Index j = 0; j < rest; j += lanes)
        store(to + j, load_column<kPairs>(from + whole + j, b.down, partner, rest - j));
    }
    return;
  }
  for (Index column = 0; column < b.columns; column += lanes) {
    for (Index row = 0; row < b.rows; row += lanes) {
      Vector<T> square[lanes];
      UNROLL for (Index i = 0; i < lanes; i++) {
        square[i] = column + i >= b.columns
                        ? Vector<T>{}
                        : load_factors<kPairs>(b[row] + (column + i) * b.across, partner, b.rows - row);
      }
      transpose(square);
      UNROLL for (Index i = 0; i < lanes; i++)
        if (row + i < b.rows) store(place(row + i, column), square[i]);
    }
  }
}

// Copies a block of the left side, whose lines lie far apart, share few sets of the cache, or need pairing.
template <bool kPairs, class T>
Matrix<T> gather(T* to, Matrix<T> a) {
  constexpr Index lanes = kLanes<T>, line = 64 / sizeof(T);
  const Matrix<T> lines = a.across == 1 ? a : a.transposed();
  const Matrix<T> copy{to, lines.rows, lines.columns, (ceil_div(lines.columns, line) | 1) * line};
  const Index whole = lines.columns / lanes * lanes, partner = a.columns * a.across;
  for (Index k = 0; k < lines.rows; k++) {
    T *const from = lines[k], *const row = copy[k];
    for (Index i = 0; i < whole; i += lanes) store(row + i, load_column<kPairs>(from + i, lines.down, partner));
    if (whole < lines.columns)
      store(row + whole, load_column<kPairs>(from + whole, lines.down, partner, lines.columns - whole));
  }
  return a.across == 1 ? copy : copy.transposed();
}

// Adds the sums of a transposed block's rows to `sums`, or with `first` stores them.
template <class T>
void sum_rows(T* sums, Matrix<T> a, bool first) {
  constexpr Index lanes = kLanes<T>;
  for (Index i = 0; i < a.rows; i += lanes) {
    double totals[lanes] = {};  // Floats alone would round more than torch's sum of sums does.
    for (Index k = 0; k < a.columns; k += 8) {
      const auto term = [&](Index j) {
        return j < a.columns ? load(a[i] + j * a.across, a.rows - i) : Vector<T>{};
      };
      const auto four = [&](Index j) { return (term(j) + term(j + 1)) + (term(j + 2) + term(j + 3)); };
      const Vector<T> part = four(k) + four(k + 4);
      for (Index lane = 0; lane < lanes; lane++) totals[lane] += part[lane];
    }
    for (Index lane = 0; lane < least(lanes, a.rows - i); lane++)
      sums[i + lane] = T((first ? 0 : sums[i + lane]) + totals[lane]);
  }
}

struct alignas(64) Scratch {
  char slab[kDepth * 2048], block[kDepth * (kBlockRows + 16) * sizeof(double)];
};
thread_local Scratch scratch;

template <class T>
void multiply_here(Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> plus, T* sums, bool in_bfloat16 = false) {
  T *const slab = (T*)scratch.slab, *const block = (T*)scratch.block;
  for (Index column = 0; column < c.columns; column += kBlockColumns<T>) {
    const Index width = least(kBlockColumns<T>, c.columns - column);
    for_each_slab<T>(a.columns, in_bfloat16, [&](auto pairs, Index k, Index depth) {
      pack_slab<pairs>(slab, b.row_range(k, depth).column_range(column, width));
      for (Index row = 0; row < c.rows; row += kBlockRows) {
        const Index height = least(kBlockRows, c.rows - row);
        const auto part = [&](Matrix<T> m) {
          return m.row_range(row, height).column_range(column, width);
        };
        Matrix<T> left = a.row_range(row, height).column_range(k, depth);
        if (const Index apart = a.across * sizeof(T); pairs || apart >= 2048 || apart % 512 == 0)
          left = gather<pairs>(block, left);
        if (sums && !column)
          sum_rows(sums + row, pairs ? a.row_range(row, height).column_range(k, 2 * depth) : left, k == 0);
        multiply_slab<pairs>(part(c), left, slab, part(k ? c : plus));
      }
    });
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

void fetch_meanwhile(std::uintptr_t address, Index bytes) {
  upcoming = {address, bytes <= 1 << 18 ? address + bytes : 0};  // More would not stay in the cache.
}

template <class T>
Packed<T>::Packed(const Threads& threads, Matrix<T> b, bool copy)
    : rows_(b.data && copy ? b.rows : 0),
      columns_(b.columns),
      panels_(rows_ * padded<T>(columns_)),
      in_place_(copy ? Matrix<T>{} : b),
      in_bfloat16_(threads.in_bfloat16) {
  if (!rows_) return;
  const Index panels = ceil_div(columns_, kPanel<T>);
  const Index tasks = threads.tasks(panels, 16 * rows_ * columns_);
  parallel(threads, tasks, [&](Index task) {
    const Index first = panels * task / tasks * kPanel<T>;
    const Index width = least(columns_, panels * (task + 1) / tasks * kPanel<T>) - first;
    for_each_slab<T>(rows_, in_bfloat16_, [&](auto pairs, Index k, Index depth) {
      pack_slab<pairs>(panels_.data() + k * padded<T>(columns_) + first * depth,
                       b.row_range(k, depth).column_range(first, width));
    });
  });
}

template <class T>
void Packed<T>::multiply(Matrix<T> c, Matrix<T> a, Matrix<T> plus) const {
  if (in_place_.data) return multiply_in_place(c, a, in_place_, plus);
  for (Index row = 0; rows_ && row < c.rows; row += kBlockRows) {
    const Index height = least(kBlockRows, c.rows - row);
    for_each_slab<T>(rows_, in_bfloat16_, [&](auto pairs, Index k, Index depth) {
      const Matrix<T> left = a.row_range(row, height).column_range(k, depth);
      multiply_slab<pairs>(c.row_range(row, height), pairs ? gather<pairs>((T*)scratch.block, left) : left,
                           panels_.data() + k * padded<T>(columns_), (k ? c : plus).row_range(row, height));
    });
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
                  plus.row_range(first, count), sums ? sums + first : nullptr, threads.in_bfloat16);
  });
}

template class Packed<float>;
template class Packed<double>;
template void multiply(const Threads&, Matrix<float>, Matrix<float>, Matrix<float>, Matrix<float>,
                       float*);
template void multiply(const Threads&, Matrix<double>, Matrix<double>, Matrix<double>,
                       Matrix<double>, double*);
