// The update's stages on torch's threads. Pieces are fixed, so the result does not depend on them.
#include <cmath>

#include "../records.h"
#include "product.h"

namespace {

using index_t = Index;
using std::fabs;
using std::pow;
using std::sqrt;

#define FUNCTION inline
#define EACH(i, n) for (index_t i = 0; i < (n); i++)
#define LEADER true
#define converge()

template <class T>
using Lanes = Vector<T>;

template <class Record>
using Held = const Record;  // No store can then change it.

template <class T, bool kWhole>
struct At {
  Index first, count;

  INLINE Lanes<T> operator()(const T* array) const { return stream(array + first, lanes()); }
  INLINE void put(T* array, Lanes<T> values) const { store(array + first, values, lanes()); }
  INLINE Index lanes() const { return kWhole ? kLanes<T> : count; }
};

template <class T, class Body>
INLINE void each(Index n, const Body& body) {
  Index i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) body(At<T, true>{i, 0});
  if (n % kLanes<T>) body(At<T, false>{i, n % kLanes<T>});
}

#include "../step.h"

constexpr Threads kAlone{nullptr, 1};

template <class T>
void negate(Matrix<T> m) {
  each<T>(m.rows * m.columns, [&](auto at) { at.put(m.data, -at(m.data)); });
}

// A gate's right root, ready to multiply one piece after another while each is in the cache.
template <class T>
class RightRoot {
  const Part<T>& part_;
  const Matrix<T> root_;
  const Packed<T> down_, up_;
  const Buffer<T> thin_;

 public:
  RightRoot(const Threads& threads, const Part<T>& part, Index gate)
      : part_(part),
        root_(dense<T>(part.right ? part.right + gate * part.right_stride : nullptr,
                       part.right_rank ? part.right_rank : width(part), width(part))),
        down_(kAlone, part.right_rank ? root_.transposed() : Matrix<T>{}),
        up_(threads, part.right_is_diagonal ? Matrix<T>{} : root_),
        thin_(row_count(part) * part.right_rank) {}

  // Whether the product goes to the other matrix rather than in place.
  bool swaps() const { return part_.right && !part_.right_rank && !part_.right_is_diagonal; }

  void multiply(Matrix<T> m, Matrix<T> other, Index first_row) const {
    if (swaps()) {
      up_.multiply(other, m);
    } else if (part_.right_rank) {
      const auto thin = dense<T>(thin_.data() + first_row * root_.rows, m.rows, root_.rows);
      down_.multiply(thin, m), negate(thin), up_.multiply(m, thin, m);
    } else if (part_.right) {
      for (Index i = 0; i < m.rows; i++)
        each<T>(m.columns, [&](auto at) { at.put(m[i], at(m[i]) * at(root_.data)); });
    }
  }
};

// Multiplies `m` by a gate's left root, in place or into `other`, and returns the product.
template <class T>
Matrix<T> times_left(const Threads& threads, const Part<T>& part, Index gate, Matrix<T> m,
                     Matrix<T> other) {
  const Index rank = part.left_rank;
  const auto root = dense<T>(part.left + gate * part.left_stride, rank ? rank : m.rows, m.rows);
  if (!rank) return multiply(threads, other, root, m), other;
  const Buffer<T> memory(rank * m.columns);
  const auto thin = dense<T>(memory.data(), rank, m.columns);
  multiply(threads, thin, root, m), negate(thin), multiply(threads, m, root.transposed(), thin, m);
  return m;
}

template <class T, class Body>
void each_piece(const Threads& threads, const Part<T>& part, Index gate, const Body& body) {
  const Index pieces = piece_count(part), work = 8 * row_count(part) * width(part);
  parallel(threads.sharing(pieces, work), pieces, [&](Index i) { body(Item{0, gate, i}); });
}

// Looks ahead and applies the roots. Returns the part with `whitened` at the product.
template <class T>
Part<T> whiten(const Threads& threads, Part<T> part, const Constants& c, Index gate) {
  Matrix<T> m = dense<T>(part.plain, row_count(part), width(part));
  Matrix<T> other = dense<T>(part.whitened, m.rows, m.columns);
  const RightRoot<T> right(threads, part, gate);
  part.whitened = (right.swaps() ? other : m).data;
  each_piece(threads, part, gate, [&](Item item) {
    const Piece<T> piece(part, item);
    const Index first = piece.first, rows = piece.end - first;
    look_ahead(part, c, item);
    right.multiply(m.row_range(first, rows), other.row_range(first, rows), first);
    if (!part.left) measure_direction(part, item);
  });
  if (!part.left) return part;
  if (right.swaps()) std::swap(m, other);
  part.whitened = times_left(threads, part, gate, m, other).data;
  each_piece(threads, part, gate, [&](Item item) { measure_direction(part, item); });
  return part;
}

template <class T>
void run(const Threads& threads, const void* records, Index count, const Constants& c,
         const void* live, bool before_roots, bool after_roots) {
  if (live && *static_cast<const T*>(live) == 0) return;
  [[maybe_unused]] const NoDenormals scope;
  for (Index i = 0; i < count; i++) {
    const Part<T>& part = static_cast<const Part<T>*>(records)[i];
    if (!part.weight->grad && !(part.bias && part.bias->grad)) continue;
    for (Index gate = 0; gate < part.gates; gate++) {
      if (before_roots) {
        each_piece(threads, part, gate, [&](Item item) { measure(part, item); });
        settle(part, c, gate);
      }
      if (!after_roots) {
        each_piece(threads, part, gate, [&](Item item) { look_ahead(part, c, item); });
        continue;
      }
      if (!before_roots)
        each_piece(threads, part, gate, [&](Item item) { measure_direction(part, item); });
      const Part<T> own = before_roots && !part.square ? whiten(threads, part, c, gate) : part;
      rescale(own, gate);
      each_piece(threads, own, gate, [&](Item item) { apply(own, c, item); });
    }
  }
}

}  // namespace

// Runs the stages before the roots or those after them; given both, it applies the roots too.
// `live` is null, or points at a zero if the step is to change nothing. Returns nonzero if memory
// ran out.
EXPORT int kfac_step(const Threads* threads, int is_double, const void* parts, Index count,
                     const Constants* constants, const void* live, int before_roots,
                     int after_roots) try {
  const auto step = is_double ? run<double> : run<float>;
  step(*threads, parts, count, *constants, live, before_roots, after_roots);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
