// The step of a gate whose only root is a thin right one, I - VᵀV. Such a product costs little but
// its passes over memory, so each piece is multiplied while it is still in the cache.
// Such gates go one after another, and so may share their matrix.
// Include this after `step.h`.
#pragma once

#include "product.h"

template <class T>
struct Thin {  // For each gate.
  T* v;        // Null unless the gate is stepped here.
  Index rank;
};

template <class T>
void step_thin(const Threads& team, const Tables<T>& t, Gate gate, Thin<T> thin) {
  const Index first = gate.first_piece, end = first + gate.pieces, first_row = t.piece[first].first_row;
  const Slot<T>& slot = t.slot[t.piece[first].slot];
  Index bias = first, rows = 0;  // The pieces of the bias follow the weight's, and are its last column.
  while (bias < end && t.piece[bias].slot == t.piece[first].slot) rows += t.piece[bias++].rows;
  const Threads alone{nullptr, 1};
  const Threads threads = team.sharing(bias - first, 4 * rows * slot.stride);
  const Matrix<T> v = dense<T>(thin.v, thin.rank, slot.stride);
  const Packed<T> down(alone, v.transposed()), up(alone, v);
  const Buffer<T> parts(rows * thin.rank);

  for (Index item = bias; item < end; item++) look_ahead(t, item);
  parallel(threads, bias - first, [&](Index i) {
    const Piece piece = t.piece[first + i];
    look_ahead(t, first + i);
    const auto m = dense<T>(slot.work + piece.first_work, piece.rows, slot.stride);
    const auto p = dense<T>(parts.data() + (piece.first_row - first_row) * thin.rank, m.rows, v.rows);
    down.multiply(p, m);
    each<T>(p.rows * p.columns, [&](auto at) { at.put(p.data, -at(p.data)); });
    up.multiply(m, p, m);
    measure_direction(t, first + i);
  });
  for (Index item = bias; item < end; item++) measure_direction(t, item);
  parallel(threads, gate.pieces, [&](Index i) { apply(t, first + i); });
}
