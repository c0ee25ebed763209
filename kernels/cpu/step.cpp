// The update's stages on torch's threads. Items are fixed, so the result does not depend on them.
#include <cmath>

#include "threads.h"

namespace {

using index_t = Index;
using std::fabs;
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
void run(const Threads& threads, const Tables<T>& tables, Index first, Index end, Index values) {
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

// Runs the stages in [first, end) over parameters that hold `values` numbers in all.
EXPORT void kfac_step(const Threads* threads, const void* tables, int is_double, int first, int end,
                      Index values) {
  if (is_double) run(*threads, *static_cast<const Tables<double>*>(tables), first, end, values);
  else run(*threads, *static_cast<const Tables<float>*>(tables), first, end, values);
}
