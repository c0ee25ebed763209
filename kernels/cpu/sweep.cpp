// The sweeps through time. In every kind's reserve, a row starts with one place for each gate:
// forward finds the input's term there, and backward leaves the gradient of that term.
#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#endif

#include "gru.h"
#include "lstm.h"
#include "rnn.h"

namespace {

// A large array comes fresh from the system at each call, and filling it page by page can take
// longer than the arithmetic. NumPy gives the same advice from the same size on.
template <class T>
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index count) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHuge = 2 << 20;
  const std::uintptr_t bytes = count * sizeof(T), skipped = -(std::uintptr_t)data % kHuge;
  if (data && bytes >= 2 * kHuge)
    madvise((char*)data + skipped, (bytes - skipped) / kHuge * kHuge, MADV_HUGEPAGE);
#endif
}

// Sequences are independent, so each task takes some of them through all steps without waiting.
Index count_tasks(const Threads& threads, const Layer& layer, Index gates) {
  return threads.tasks(ceil_div(layer.sizes[0], 4), layer.rows * gates * layer.state);
}

// The first sequence of a task, such that all tasks have about as many rows.
Index first_sequence(const Layer& layer, Index task, Index tasks) {
  Index sequence = 0, length = layer.steps;
  for (Index rows = 0; rows * tasks < layer.rows * task; sequence++, rows += length)
    while (layer.sizes[length - 1] <= sequence) length--;
  return sequence;
}

// Calls `visit(step, its first row)` for each task and time step.
template <class T, class Visit>
void for_each_step(const Threads& threads, const Layer& layer, Index gates, bool descending,
                   const Visit& visit) {
  const Index batch = layer.sizes[0], tasks = count_tasks(threads, layer, gates);
  const Buffer<T> scratch(batch * gates);
  parallel(threads, tasks, [&](Index task) {
    const Index first = first_sequence(layer, task, tasks);
    const Index end = first_sequence(layer, task + 1, tasks);
    for (Index count = 0, done = 0; count < layer.steps; count++) {
      const Index size = layer.sizes[descending ? layer.steps - 1 - count : count];
      const Index row = first + (descending ? layer.rows - done - size : done);
      const Index live = least(end, size) - first;
      done += size;
      if (live <= 0) continue;
      const auto rows = [&](void* data, Index width, Index from) {
        return dense<T>(data, 0, width).row_range(from, live);
      };
      const Index bytes = layer.keeps * layer.kept * sizeof(T), next = descending ? row - size : row + size;
      fetch_meanwhile((std::uintptr_t)layer.reserve + next * bytes, live * bytes);
      visit(Step<T>{rows(layer.reserve, layer.kept, layer.keeps ? row : first),
                    rows(layer.y, layer.state, row), rows(layer.h, layer.state, first),
                    rows(layer.c, layer.hidden, first), rows(layer.mask, layer.state, first),
                    rows(scratch.data(), gates, first)},
            row);
    }
  });
}

// Without a matrix, each gate takes the input as it is.
template <class T>
void repeat_input(Matrix<T> terms, Matrix<T> x, Matrix<T> bias) {
  for (Index row = 0; row < x.rows; row++) {
    for (Index gate = 0; gate < terms.columns; gate += x.columns) {
      const T* shift = bias.column_range(gate, x.columns).data;
      FOR_LANES(at, x.columns) at.set(terms[row] + gate, at(x[row]) + at.or_zero(shift));
    }
  }
}

template <class T>
void sum_gates(Matrix<T> dx, Matrix<T> g) {
  for (Index row = 0; row < dx.rows; row++) {
    FOR_LANES(at, dx.columns) {
      Vector<T> sum{};
      for (Index gate = 0; gate < g.columns; gate += dx.columns) sum += at(g[row] + gate);
      at.set(dx[row], sum);
    }
  }
}

// A product inside the sweep finds its rows in the cache, but reads its weights at every step. With
// few rows a step and weights that do not stay in the cache, one product for all rows is faster.
template <class T>
bool input_inside_sweep(const Threads& threads, const Layer& layer, Index gates) {
  const Index rows = layer.rows / layer.steps / count_tasks(threads, layer, gates);
  const Index bytes = gates * (layer.input + layer.state) * sizeof(T);
  return !layer.weight_ih || !layer.keeps || layer.steps == 1 || rows >= 24 ||
         (rows >= 4 && bytes <= 1 << 19);
}

// c = a weight + plus, for all rows of a layer at once.
template <class T>
void multiply_all(const Threads& threads, const Layer& layer, Matrix<T> c, Matrix<T> a,
                  Matrix<T> weight, Matrix<T> plus = {}) {
  if (layer.packs()) multiply(threads, c, a, weight, plus);
  else Packed<T>(threads, weight, false).multiply(c, a, plus);
}

template <class T, class Cell>
void forward(const Threads& threads, const Layer& layer) {
  const Index gates = Cell::kGates * layer.hidden;
  const Matrix<T> x = dense<T>(layer.x, layer.rows, layer.input);
  const Matrix<T> weight = dense<T>(layer.weight_ih, gates, layer.input).transposed();
  const Norm<T> norm(layer.norm_ih, layer.bias_ih, gates);
  const Matrix<T> bias = repeated<T>(norm ? nullptr : layer.bias_ih, gates);
  advise_huge_pages<T>(layer.reserve, layer.keeps * layer.rows * layer.kept);
  advise_huge_pages<T>(layer.y, layer.rows * layer.state);
  const bool inside = input_inside_sweep<T>(threads, layer, gates);
  if (!inside) {
    const Matrix<T> reserve = dense<T>(layer.reserve, layer.rows, layer.kept);
    multiply_all(threads, layer, reserve.column_range(0, gates), x, weight, bias);
  }
  const Packed<T> packed(threads, inside ? weight : Matrix<T>{}, layer.packs());
  const Cell cell(threads, layer, true);
  for_each_step<T>(threads, layer, gates, layer.reverse, [&](const Step<T>& step, Index row) {
    const Matrix<T> terms = step.reserve.column_range(0, gates), now = x.row_range(row, terms.rows);
    if (!weight.data) repeat_input(terms, now, bias);
    else if (inside) packed.multiply(terms, now, bias);
    for (Index i = 0; norm && i < terms.rows; i++) norm.forward(terms[i], terms[i] + layer.at_norm_ih);
    cell.forward(step);
  });
}

// The weights' gradients, from the rows that backward has left. With a norm on the input's product,
// the first places of a row then hold the gradient before it.
template <class T, class Cell>
void gradients(const Threads& threads, const Layer& layer) {
  const Index gates = Cell::kGates * layer.hidden;
  const Matrix<T> reserve = dense<T>(layer.reserve, layer.rows, layer.kept);
  const Norm<T> norm(layer.norm_ih, nullptr, gates);
  Cell::gradients(threads, layer, reserve);
  if (norm) {
    column_sums(threads, reserve, 0, gates, layer.d_bias_ih);
    parallel(threads.sharing(layer.rows, 16 * layer.rows * gates), layer.rows,
             [&](Index row) { norm.backward(reserve[row], reserve[row] + layer.at_norm_ih); });
    column_sums(threads, reserve, layer.at_norm_ih, gates, layer.d_norm_ih);
  }
  weight_gradients(threads, reserve.column_range(0, gates), dense<T>(layer.x, layer.rows, layer.input),
                   layer.d_weight_ih, norm ? nullptr : layer.d_bias_ih);
}

template <class T, class Cell>
void backward(const Threads& threads, const Layer& layer) {
  const Index gates = Cell::kGates * layer.hidden;
  const Matrix<T> reserve = dense<T>(layer.reserve, layer.rows, layer.kept);
  const Matrix<T> g = reserve.column_range(0, gates);
  const Matrix<T> dx = dense<T>(layer.dx, layer.rows, layer.input);
  const Matrix<T> weight = dense<T>(layer.weight_ih, gates, layer.input);
  advise_huge_pages<T>(layer.dx, layer.rows * layer.input);
  const bool inside = dx.data && !layer.norm_ih && input_inside_sweep<T>(threads, layer, gates);
  const Packed<T> packed(threads, inside ? weight : Matrix<T>{}, layer.packs());
  const Cell cell(threads, layer, false);
  for_each_step<T>(threads, layer, gates, !layer.reverse, [&](const Step<T>& step, Index row) {
    cell.backward(step);
    const Index live = step.h.rows;
    if (inside && weight.data) packed.multiply(dx.row_range(row, live), g.row_range(row, live));
    else if (inside) sum_gates(dx.row_range(row, live), g.row_range(row, live));
  });
  gradients<T, Cell>(threads, layer);
  if (dx.data && !inside) multiply_all(threads, layer, dx, g, weight);
}

enum Job { kForward, kBackward, kGradients };

template <class T, class Cell>
constexpr void (*kJobs[])(const Threads&, const Layer&) = {forward<T, Cell>, backward<T, Cell>,
                                                           gradients<T, Cell>};

template <class T>
void sweep(const Threads& threads, const Layer& layer, Job job) {
  if (layer.kind == kRnn) kJobs<T, Rnn<T>>[job](threads, layer);
  if (layer.kind == kGru) kJobs<T, Gru<T>>[job](threads, layer);
  if (layer.kind == kLstm) kJobs<T, Lstm<T>>[job](threads, layer);
}

}  // namespace

// Returns 0, or 1 if memory ran out.
EXPORT int kfac_sweep(const Threads* threads, int is_double, const Layer* layer, int job) try {
  (is_double ? sweep<double> : sweep<float>)(*threads, *layer, Job(job));
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
