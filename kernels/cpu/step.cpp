// The update's stages on torch's threads. Items are fixed, so the result does not depend on them.
#include <cmath>

#include "product.h"

namespace {

using index_t = Index;
using std::exp;
using std::fabs;
using std::pow;
using std::sqrt;

#define FUNCTION inline
#define EACH(i, n) for (index_t i = 0; i < (n); i++)
#define LEADER true
#define converge()

template <class T>
using Part = Vector<T>;

template <class T, bool kWhole>
struct At {
  Index first, count;

  INLINE Part<T> operator()(const T* array) const { return stream(array + first, lanes()); }
  INLINE void put(T* array, Part<T> part) const { store(array + first, part, lanes()); }
  INLINE Index lanes() const { return kWhole ? kLanes<T> : count; }
};

template <class T, class Body>
INLINE void each(Index n, const Body& body) {
  Index i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) body(At<T, true>{i, 0});
  if (n % kLanes<T>) body(At<T, false>{i, n % kLanes<T>});
}

#include "../step.h"
#include "thin.h"

template <class T>
void run(const Threads& threads, const void* memory, const void* roots, const void* live,
         Index first, Index end, Index values) {
  if (live && *static_cast<const T*>(live) == 0) return;
  const Tables<T>& tables = *static_cast<const Tables<T>*>(memory);
  const Thin<T>* thin = static_cast<const Thin<T>*>(roots);
  for (Index stage = first; stage < end; stage++) {
    const Index items = count_items(tables, stage);
    const Index work = items == tables.pieces ? 4 * values : 0;
    parallel(threads.sharing(items, work), items, [&](Index item) {
      if (stage < kLookAhead || !thin[tables.piece[item].gate].v) run_item(tables, stage, item);
    });
    for (Index gate = 0; stage == kApply && gate < tables.gates; gate++)
      if (thin[gate].v) step_thin(threads, tables, tables.gate[gate], thin[gate]);
  }
}

struct Stacks {  // `count` matrices each: `c` is rows by columns, and `a` rows by depth.
  void *a, *b, *c;
  Index count, rows, depth, columns;
};

template <class T>
void products(const Threads& threads, const Stacks& s) {
  const auto matrix = [](void* stack, Index i, Index rows, Index columns) {
    return dense<T>(static_cast<T*>(stack) + i * rows * columns, rows, columns);
  };
  for (Index i = 0; i < s.count; i++)
    multiply(threads, matrix(s.c, i, s.rows, s.columns), matrix(s.a, i, s.rows, s.depth),
             matrix(s.b, i, s.depth, s.columns));
}

}  // namespace

// The products with whole roots, between the stages.
EXPORT int kfac_products(const Threads* threads, int is_double, const Stacks* stacks) {
  (is_double ? products<double> : products<float>)(*threads, *stacks);
  return 0;
}

// Runs the stages in [first, end) over parameters that hold `values` numbers in all. `live` is null,
// or points at a zero if the step is to change nothing. Returns nonzero if memory ran out.
EXPORT int kfac_step(const Threads* threads, int is_double, const void* tables, const void* thin,
                     const void* live, int first, int end, Index values) try {
  (is_double ? run<double> : run<float>)(*threads, tables, thin, live, first, end, values);
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
