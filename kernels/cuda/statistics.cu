// One stage of the statistics, for a table of `Rows` or of `Fold`, with a warp for each item.
#ifndef WARP
#define WARP 32
#endif

#define FUNCTION __device__ inline
#define EACH(i, n) for (index_t i = threadIdx.x % WARP; i < (n); i += WARP)
#define LEADER (threadIdx.x % WARP == 0)

template <class T>
FUNCTION T total(T own) {
  for (int lanes = WARP / 2; lanes; lanes /= 2) own += __shfl_xor_sync(0xffffffffu, own, lanes);
  return own;
}

#include "fold.h"

constexpr index_t kPiece = 1024;  // The values that a warp blends.

FUNCTION const real_t* row_of(const Rows<real_t>& rows, index_t matrix, index_t i) {
  return rows.data + matrix * rows.across + (rows.chosen ? rows.chosen[i] : i) * rows.down;
}

FUNCTION real_t flushed(real_t x) {
  return fabs(x) <= real_t(sizeof x == 4 ? 1.0842021724855044e-19 : 1.4916681462400413e-154) ? 0 : x;
}

// Without `wild`, all that counts is whether a length is zero.
FUNCTION void measure_row(const Rows<real_t>& rows, index_t item) {
  const real_t* const row = row_of(rows, item / rows.count, item % rows.count);
  real_t sum = 0;
  EACH(j, rows.width) sum += rows.wild ? flushed(row[j]) * flushed(row[j]) : fabs(row[j]);
  sum = total(sum);
  if (LEADER) rows.lengths[item] = sqrt(sum + rows.bias);
}

// The lower median of the positive lengths, bit by bit: their bits are ordered as they are.
FUNCTION real_t median(const real_t* lengths, index_t count) {
  int positive = 0;
  EACH(i, count) positive += lengths[i] > 0;
  const int middle = (total(positive) - 1) / 2;
  union { unsigned long long bits; real_t value; } found = {0}, trial;
  for (int bit = 8 * sizeof(real_t) - 2; bit >= 0; bit--) {
    trial.bits = found.bits | 1ull << bit;
    int below = 0;
    EACH(i, count) below += lengths[i] > 0 && lengths[i] < trial.value;
    if (total(below) <= middle) found = trial;
  }
  return found.value;
}

FUNCTION void add_column(const Rows<real_t>& rows, index_t item) {
  const index_t size = rows.width + rows.bias, matrix = item / size, j = item % size;
  const real_t usual = rows.wild ? median(rows.lengths + matrix * rows.count, rows.count) : 0;
  real_t sizes = 0, squares = 0, used = 0;
  EACH(i, rows.count) {
    real_t value = j < rows.width ? flushed(row_of(rows, matrix, i)[j]) : 1;
    const real_t length = rows.wild ? rows.lengths[matrix * rows.count + i] : 0;
    if (length > real_t(rows.wild) * usual) value *= usual / length;
    if (rows.columns) rows.columns[item * rows.count + i] = value;
    sizes += fabs(value), squares += value * value;
    bool is_used = false;
    for (index_t k = 0; rows.nonzero && !item && k < rows.matrices && !is_used; k++)
      is_used = rows.lengths[k * rows.count + i] != 0;
    used += is_used;
  }
  sizes = total(sizes), squares = total(squares), used = total(used);
  if (LEADER && rows.absolute) rows.absolute[item] += real_t(rows.weight) * sizes;
  if (LEADER && !rows.is_dense) rows.sums[item] += real_t(rows.weight) * squares;
  if (LEADER && rows.nonzero && !item) *rows.nonzero += real_t(rows.weight) * used;
}

FUNCTION index_t pieces_of(const Fold<real_t>& fold) { return (values_of(fold) + kPiece - 1) / kPiece; }

FUNCTION void fold_item(const Fold<real_t>& fold, index_t stage, index_t item) {
  if (stage == kTraces) {
    const real_t trace = trace_of(fold, fold.sums, item);
    if (LEADER) fold.traces[item] = trace;
  } else if (stage == kForget) {
    forget_if_wild(fold, item);
  } else if (stage == kBlend) {
    const index_t matrix = item / pieces_of(fold), start = item % pieces_of(fold) * kPiece;
    const index_t first = matrix * values_of(fold) + start, left = values_of(fold) - start;
    const Blend<real_t> blend(fold, matrix);
    if (blend.rate > 0) EACH(j, left < kPiece ? left : kPiece)
      fold.average[first + j] = blend(fold.average[first + j], fold.sums[first + j]);
  } else if (LEADER && Blend<real_t>(fold, item).rate > 0) {
    fold.seen[item] = true;
  }
}

// `live` is null, or points at a zero if nothing is to change. Any number of warps does all items.
extern "C" __global__ void statistics(const void* table, index_t count, const real_t* live,
                                      index_t stage) {
  if (live && *live == 0) return;
  const index_t warps = (index_t)gridDim.x * blockDim.x / WARP;
  index_t item = ((index_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
  for (index_t place = 0, items; place < count; place++, item -= items) {
    if (stage == kLengths || stage == kColumns) {
      const Rows<real_t>& rows = static_cast<const Rows<real_t>*>(table)[place];
      items = rows.matrices * (stage == kColumns ? rows.width + rows.bias : rows.lengths ? rows.count : 0);
      for (; item < items; item += warps) stage == kColumns ? add_column(rows, item) : measure_row(rows, item);
    } else {
      const Fold<real_t>& fold = static_cast<const Fold<real_t>*>(table)[place];
      items = fold.matrices * (stage == kBlend ? pieces_of(fold) : 1);
      for (; item < items; item += warps) fold_item(fold, stage, item);
    }
  }
}
