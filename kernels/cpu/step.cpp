// The update's stages on torch's threads. Items are fixed, so the result does not depend on them.
#include <cmath>

#include "threads.h"

namespace {

using index_t = Index;
using std::fabs;
using std::pow;
using std::sqrt;

#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define FUNCTION inline
#define EACH(i, n) PRAGMA(omp simd) for (index_t i = 0; i < (n); i++)
#define SUM(i, n, ...) PRAGMA(omp simd reduction(+ : __VA_ARGS__)) for (index_t i = 0; i < (n); i++)
#define LEADER true
#define total(x) (x)
#define converge()

#include "../step.h"

template <class T>
void run(const Threads& threads, const void* memory, const void* live, Index first, Index end,
         Index values) {
  if (live && *static_cast<const T*>(live) == 0) return;
  const Tables<T>& tables = *static_cast<const Tables<T>*>(memory);
  for (Index stage = first; stage < end; stage++) {
    const Index items = count_items(tables, stage);
    const Index tasks = threads.tasks(items, items == tables.pieces ? 4 * values : 0);
    parallel(threads, tasks, [&](Index task) {
      for (Index item = items * task / tasks; item < items * (task + 1) / tasks; item++)
        run_item(tables, stage, item);
    });
  }
}

}  // namespace

// Runs the stages in [first, end) over parameters that hold `values` numbers in all. `live` is null,
// or points at a zero if the step is to change nothing.
EXPORT void kfac_step(const Threads* threads, const void* tables, const void* live, int is_double,
                      int first, int end, Index values) {
  (is_double ? run<double> : run<float>)(*threads, tables, live, first, end, values);
}
