// Matrix products in float or double. Each entry is summed in one fixed order, so a result does
// not depend on the number of threads.
#pragma once

#include <memory>
#include <new>

#include "threads.h"

// A view. One of its two strides must be 1, and for a result that must be `across`.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0, columns = 0, down = 0, across = 1;

  T* operator[](Index row) const { return data + row * down; }
  Matrix transposed() const { return {data, columns, rows, across, down}; }
  Matrix row_range(Index first, Index count) const {
    return {data ? data + first * down : nullptr, count, columns, down, across};
  }
  Matrix column_range(Index first, Index count) const {
    return transposed().row_range(first, count).transposed();
  }
};

template <class T>
Matrix<T> dense(void* data, Index rows, Index columns) {
  return {static_cast<T*>(data), rows, columns, columns, 1};
}

// A vector as every row of a matrix, such as a bias.
template <class T>
Matrix<T> repeated(void* data, Index columns) {
  return {static_cast<T*>(data), 0, columns, 0, 1};
}

// Uninitialized memory that starts at a cache line. Throws std::bad_alloc.
template <class T>
class Buffer {
  std::unique_ptr<char[]> bytes_;

 public:
  explicit Buffer(Index count) : bytes_(new char[count * sizeof(T) + 64]) {}
  T* data() const { return (T*)(bytes_.get() + -(std::uintptr_t)bytes_.get() % 64); }
};

// Names memory that this thread will soon need, and that need not be valid. Its products fetch a
// few lines of it with each tile, while they are bound by arithmetic.
void fetch_meanwhile(std::uintptr_t address, Index bytes);

// A right-hand side, copied into the order in which products read it.
template <class T>
class Packed {
  Index rows_, columns_;
  Buffer<T> panels_;
  Matrix<T> in_place_;
  bool in_bfloat16_;

 public:
  // One that meets too few rows to repay the copy is read where it is.
  Packed(const Threads& threads, Matrix<T> b, bool copy = true);

  // c = a b + plus, on this thread. `plus` may be `c` or empty; the rows of `a` are contiguous.
  void multiply(Matrix<T> c, Matrix<T> a, Matrix<T> plus = {}) const;

  // c += bᵀ b on and below the diagonal. Some entries above it change too. Not in bfloat16.
  void add_lower_square(const Threads& threads, Matrix<T> c) const;
};

// Overwrites the entries above the diagonal with those below.
template <class T>
void mirror_lower(Matrix<T> c) {
  constexpr Index lanes = kLanes<T>;
  for (Index row = 0; row < c.rows; row += lanes) {
    const Index height = least(lanes, c.rows - row);
    for (Index column = 0; column < row; column += lanes) {
      Vector<T> square[lanes];
      UNROLL for (Index i = 0; i < lanes; i++)
        square[i] = i < height ? load(c[row + i] + column) : Vector<T>{};
      transpose(square);
      UNROLL for (Index i = 0; i < lanes; i++) store(c[column + i] + row, square[i], height);
    }
    for (Index i = row; i < row + height; i++)
      for (Index j = row; j < i; j++) c[j][i] = c[i][j];
  }
}

// c = a b + plus, where `plus` may be `c` or empty. With `sums`, which needs a transposed `a`, the
// sum of each row of `a` is stored there too.
template <class T>
void multiply(const Threads& threads, Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> plus = {},
              T* sums = nullptr);
