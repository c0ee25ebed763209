// The element-wise part of the default update, for all parameters at once. `_step.py` is its twin
// and gives the equations; `_stacked.py` builds the tables below.
//
// One source serves the CPU and CUDA. A stage takes one item at a time, in a team: a thread's vector
// lanes, or a warp. The including file defines `index_t` and:
//
//   FUNCTION           the qualifiers of a function
//   Part<T>            what a member holds at once: a vector, or one number
//   each<T>(n, body)   calls `body(at)` for the parts of [0, n) that fall to this member. `at(array)`
//                      reads such a part, with zeros past the end, and `at.put(array, part)` writes it
//   absolute, root     of a part
//   total(part)        the team's sum
//   EACH(i, n)         a loop over single numbers that the team shares; `total` adds those up too
//   LEADER             true in one member
//   converge()         returns once all members have come this far

// All fields have eight bytes.
template <class T>
struct Slot {  // A weight or a bias.
  T *weight, *grad;  // `grad` is null if there is none in this step.
  const float* rate_at;  // Where the rate is, if it is on the device.
  double rate, momentum, weight_decay;
  T* mean;
  T* square;   // Only if it follows Adam.
  T* visited;  // Only for a block's weight.
  T* row_square;  // Each row's running square, if those stand in for a diagonal left factor.
  T *work, *result;  // Its columns of its block's matrices, before and after the roots.
  index_t stride, columns;  // Between the rows of those two, and of all others.
  double scale, shrinkage, row_power;
};

struct Piece {  // Rows of one gate of one slot.
  index_t slot, gate, first_row, rows, first_flag;
  index_t first_work;  // Where they start in `work` and `result`.
};

struct Gate {
  index_t first_piece, pieces;
};

struct Unit {  // A block, or a parameter that has none.
  index_t slot, first_gate, gates, votes;
};

template <class T>
struct Trend {  // A negative pace is minus the calm.
  T count, level, square, peak_rate, pace, rate, age;
};

template <class T>
struct Sums {
  T grad, dot, mean, entries;  // g·g, g·m, m·m, and how many g are not zero.
};

template <class T>
struct Verdict {
  T norm, entries, cosine, votes, clip, fresh, size, decay;
};

struct Constants {  // As in `_step.py`.
  double base_rate, memory, spike, fade, least_anneal, scheduled_age, anneal_steps, decay, first_pace, most_pace,
      warm_steps, steady, bounce, calming, longest_gap, row_damping, decay_fades, decay_tapers;
};

// A plain row has no zero among its weights and its momentum, so that `apply` need not read those.
enum Row { kIdle, kLive, kPlain };

template <class T>
struct Tables {
  index_t pieces, gates, units;
  const Piece* piece;
  const Gate* gate;
  const Unit* unit;
  const Slot<T>* slot;
  Trend<T>* trend;  // For each gate, as are the next two.
  const T* gain;
  Verdict<T>* verdict;
  Sums<T>* sums;        // For each piece.
  unsigned char* flag;  // For each row, a Row.
  Constants constants;
};

enum Stage { kMeasure, kGather, kSettle, kLookAhead, kMeasureDirection, kApply };

template <class T>
FUNCTION T smaller(T a, T b) { return a < b ? a : b; }
template <class T>
FUNCTION T larger(T a, T b) { return a > b ? a : b; }
template <class T>
FUNCTION T rate_of(const Slot<T>& slot) { return slot.rate_at ? T(*slot.rate_at) : T(slot.rate); }
template <class T>
FUNCTION index_t place(const Piece& piece, const Slot<T>& slot, index_t row) {
  return piece.first_work + (row - piece.first_row) * slot.stride;
}

template <class T>
FUNCTION void measure(const Tables<T>& t, index_t item) {
  const Piece piece = t.piece[item];
  const Slot<T> slot = t.slot[piece.slot];
  const Part<T> zero{}, one = zero + 1;
  unsigned char* const flag = t.flag + piece.first_flag;
  Part<T> grad{}, dot{}, mean{}, entries{};
  for (index_t row = 0; slot.grad && row < piece.rows; row++) {
    const index_t start = (piece.first_row + row) * slot.columns;
    Part<T> mm{}, count{};
    each<T>(slot.columns, [&](auto at) {
      const Part<T> g = at(slot.grad + start), m = at(slot.mean + start);
      grad += g * g, dot += g * m, mm += m * m, count += g != 0 ? one : zero;
    });
    const bool live = total(count) > 0;
    if (LEADER) flag[row] = live ? kLive : kIdle;
    if (live) mean += mm, entries += count;
  }
  const Sums<T> sums{total(grad), total(dot), total(mean), total(entries)};
  if (LEADER) t.sums[item] = sums;
}

template <class T>
FUNCTION void gather(const Tables<T>& t, index_t item) {
  const Unit unit = t.unit[item];
  for (index_t gate = unit.first_gate; gate < unit.first_gate + unit.gates; gate++) {
    const Sums<T>* sums = t.sums + t.gate[gate].first_piece;
    T grad = 0, dot = 0, mean = 0, entries = 0;
    EACH(i, t.gate[gate].pieces) {
      grad += sums[i].grad, dot += sums[i].dot, mean += sums[i].mean, entries += sums[i].entries;
    }
    const T norm = sqrt(total(grad)), length = sqrt(total(mean));
    dot = total(dot), entries = total(entries);
    const T votes = unit.votes && norm > 0;
    const T cosine = norm > 0 && length > 0 ? larger(T(-1), smaller(T(1), dot / norm / length)) : 0;
    if (LEADER) t.verdict[gate] = {norm, entries, cosine, votes, 0, 0, 0, 0};
  }
}

template <class T>
FUNCTION void follow(Trend<T>& trend, const Constants& c, T own, T common, T votes) {
  if (trend.pace < 0 || trend.pace == 1) {
    const T guide = own * fabs(own) > T(c.steady) ? own : common;
    const T calm = fabs(trend.pace) * exp(T(c.calming) * (guide + T(c.bounce)));
    trend.pace = calm < 1 ? -larger(calm, 1 / T(c.most_pace)) : 1;
    if (calm < 1) return;
  }
  const bool warm = trend.pace >= 1 || votes == 0;
  const T floor = warm ? 1 : smaller(T(1), T(c.first_pace) + (trend.count - 1) / T(c.warm_steps));
  const T cosine = floor == 1 ? own : common;
  const T push = 2 * (cosine * fabs(cosine) - (floor == 1 ? T(c.steady) : 0));
  const T pace = larger(trend.pace, floor);
  const T raised = pace < 1 ? smaller(pace * (1 + 2 * push), T(1)) : pace + 2 * push;
  const T moved = push > 0 ? raised : pace / (1 - push);
  trend.pace = smaller(T(c.most_pace), larger(floor, moved));
}

template <class T>
FUNCTION void settle(const Tables<T>& t, index_t item) {
  T cosines = 0, votes = 0;
  EACH(i, t.gates) {
    cosines += t.verdict[i].votes * t.verdict[i].cosine, votes += t.verdict[i].votes;
  }
  votes = total(votes), cosines = total(cosines) / larger(votes, T(1));
  if (!LEADER) return;
  const Constants& c = t.constants;
  const Unit unit = t.unit[item];
  const Slot<T>& slot = t.slot[unit.slot];
  const index_t end = unit.first_gate + unit.gates;
  T levels = 0;
  for (index_t gate = unit.first_gate; gate < end; gate++) {
    Trend<T>& trend = t.trend[gate];
    Verdict<T>& verdict = t.verdict[gate];
    if (verdict.norm > 0) {
      if (trend.level == 0) trend.level = verdict.norm;
      const T kept = smaller(verdict.norm, T(c.spike) * trend.level);
      trend.count += 1;
      trend.level += T(0.1) * (kept - trend.level);
      trend.square += larger(1 / T(c.memory), 1 / trend.count) * (kept * kept - trend.square);
      trend.peak_rate = larger(trend.peak_rate, rate_of(slot));
      const T bold = smaller(T(1), trend.peak_rate / T(c.base_rate));
      if (trend.count > 1 && (trend.age < T(c.scheduled_age) || trend.rate == rate_of(slot)))
        trend.age += bold * bold / T(c.anneal_steps);
      trend.rate = rate_of(slot);
      follow(trend, c, verdict.cosine, cosines, votes);
      verdict.clip = kept / verdict.norm;
      const T fresh = trend.pace < 0 ? 1 - pow(T(slot.momentum), -trend.pace) : T(1 - slot.momentum);
      verdict.fresh = larger(fresh, 1 / trend.count);
    }
    levels += trend.level;
  }
  for (index_t gate = unit.first_gate; gate < end; gate++) {
    const Trend<T>& trend = t.trend[gate];
    Verdict<T>& verdict = t.verdict[gate];
    if (!(verdict.norm > 0)) continue;
    const T bold = smaller(T(1), trend.peak_rate / T(c.base_rate));
    const T anneal = larger(T(c.least_anneal), 1 / sqrt(1 + trend.age));
    const T fade = smaller(T(c.fade) * verdict.norm / sqrt(trend.square), T(1));
    const T weakness = sqrt(smaller(levels / unit.gates / trend.level, T(50)));
    const T gain = slot.square ? smaller(t.gain[gate] / bold, T(1)) : t.gain[gate] * weakness;
    verdict.size = (trend.pace < 0 ? sqrt(-trend.pace) : trend.pace) * anneal * fade * gain;
    verdict.decay = smaller(T(fabs(trend.pace)), T(1)) * anneal * T(c.decay) * (c.decay_fades ? fade : 1);
    if (c.decay_tapers && trend.peak_rate > 0) verdict.decay *= trend.rate / trend.peak_rate;
  }
}

template <class T>
FUNCTION void look_ahead(const Tables<T>& t, index_t item) {
  const Piece piece = t.piece[item];
  const Slot<T> slot = t.slot[piece.slot];
  const Verdict<T> verdict = t.verdict[piece.gate];
  const T clip = verdict.clip, fresh = verdict.fresh, count = t.trend[piece.gate].count;
  const T stale = T(1e-4) * clip * verdict.norm / sqrt(larger(verdict.entries, T(1)));
  const T rate = larger(T(0.01), 1 / larger(count, T(1)));
  const Part<T> zero{}, one = zero + 1;
  unsigned char* flag = t.flag + piece.first_flag;
  for (index_t row = piece.first_row; row < piece.first_row + piece.rows; row++, flag++) {
    T* const work = slot.square ? slot.square + row * slot.columns : slot.work + place(piece, slot, row);
    if (!(slot.grad && fresh > 0 && *flag)) {
      if (!slot.square) each<T>(slot.columns, [&](auto at) { at.put(work, zero); });
      continue;
    }
    const T *grad = slot.grad + row * slot.columns, *weight = slot.weight + row * slot.columns;
    T* const mean = slot.mean + row * slot.columns;
    Part<T> energy{}, plain{};
    each<T>(slot.columns, [&](auto at) {
      const Part<T> raw = at(grad), g = clip * raw, w = at(weight), before = at(mean);
      const Part<T> blend = before + fresh * (g - before);
      const Part<T> m = raw != 0 ? blend : absolute(blend) < stale ? zero : blend;
      at.put(mean, m);
      energy += g * g, plain += w == 0 ? zero : m == 0 ? zero : one;
      if (slot.square) at.put(work, at(work) + rate * (g * g - at(work)));
      else at.put(work, w == 0 ? zero : m + fresh * (g - m));
    });
    if (total(plain) == slot.columns && LEADER) *flag = kPlain;
    if (!slot.row_square || !slot.visited) continue;
    const T sum = total(energy), gap = count - slot.visited[row];
    const T kept = gap == 1 ? T(0.99) : pow(T(0.99), gap);
    if (LEADER) slot.row_square[row] = kept * slot.row_square[row] + T(0.01) * sum;
  }
}

template <class T>
FUNCTION T usual_row_square(const Tables<T>& t, const Slot<T>& slot, index_t gate) {
  const Trend<T>& trend = t.trend[gate];
  const T rows = larger(t.verdict[gate].entries, T(1)) / T(slot.stride);
  return trend.level * trend.level * (1 - pow(T(0.99), trend.count)) / rows;
}

// A row's entry of a diagonal left root.
template <class T>
FUNCTION T row_factor(const Tables<T>& t, const Slot<T>& slot, index_t row, T usual) {
  if (!slot.row_square || !(usual > 0)) return 1;
  const T square = slot.row_square[row] / usual + T(t.constants.row_damping);
  return slot.row_power == 0.5 ? 1 / sqrt(square) : pow(square, T(-slot.row_power));
}

template <class T>
FUNCTION void measure_direction(const Tables<T>& t, index_t item) {
  const Piece piece = t.piece[item];
  const Slot<T> slot = t.slot[piece.slot];
  const T usual = usual_row_square(t, slot, piece.gate);
  Part<T> squares{};
  for (index_t row = 0; slot.grad && usual > 0 && !slot.square && row < piece.rows; row++) {
    if (!t.flag[piece.first_flag + row]) continue;
    const T* u = slot.result + place(piece, slot, piece.first_row + row);
    const T factor = row_factor(t, slot, piece.first_row + row, usual);
    each<T>(slot.columns, [&](auto at) {
      const Part<T> scaled = factor * at(u);
      squares += scaled * scaled;
    });
  }
  const T sum = total(squares);
  if (LEADER) t.sums[item].grad = sum;
}

template <class T>
FUNCTION void apply(const Tables<T>& t, index_t item) {
  const Piece piece = t.piece[item];
  const Slot<T> slot = t.slot[piece.slot];
  if (!slot.grad) return;
  const Verdict<T> verdict = t.verdict[piece.gate];
  const Sums<T>* sums = t.sums + t.gate[piece.gate].first_piece;
  T square = 0;
  EACH(i, t.gate[piece.gate].pieces) square += sums[i].grad;
  square = total(square);
  const T rate = rate_of(slot), size = rate * T(slot.scale) * verdict.size;
  const T count = t.trend[piece.gate].count, length = sqrt(larger(verdict.entries, T(1)));
  const T scale = square > 0 ? size * length / sqrt(square) : 0;
  const T epsilon = T(1e-6) * verdict.clip * verdict.norm / length;
  const T kept = 1 - rate * T(slot.weight_decay), decay = rate * T(slot.shrinkage) * verdict.decay;
  const T usual = usual_row_square(t, slot, piece.gate), longest_gap = T(t.constants.longest_gap);
  const Part<T> zero{};
  const unsigned char* flag = t.flag + piece.first_flag;
  for (index_t row = piece.first_row; row < piece.first_row + piece.rows; row++, flag++) {
    T* const weight = slot.weight + row * slot.columns;
    if (!(verdict.fresh > 0 && *flag)) {
      if (kept != 1) each<T>(slot.columns, [&](auto at) { at.put(weight, kept * at(weight)); });
      continue;
    }
    T shrunk = kept;
    if (slot.visited) {
      shrunk /= 1 + decay * larger(T(1), smaller(count - slot.visited[row], longest_gap));
      converge();
      if (LEADER) slot.visited[row] = count;
    }
    const T *grad = slot.grad + row * slot.columns, *mean = slot.mean + row * slot.columns;
    if (slot.square) {
      const T* v = slot.square + row * slot.columns;
      each<T>(slot.columns, [&](auto at) {
        const Part<T> w = at(weight), m = at(mean), unmoved = kept * w;
        const Part<T> moved = shrunk * w - size * m / (root(at(v)) + epsilon);
        at.put(weight, at(grad) != 0 ? moved : m == 0 ? unmoved : w == 0 ? unmoved : moved);
      });
      continue;
    }
    const T *u = slot.result + place(piece, slot, row);
    const T along = scale * row_factor(t, slot, row, usual);
    if (*flag == kPlain) {
      each<T>(slot.columns, [&](auto at) { at.put(weight, shrunk * at(weight) - along * at(u)); });
      continue;
    }
    each<T>(slot.columns, [&](auto at) {
      const Part<T> w = at(weight), g = at(grad), moved = shrunk * w - along * at(u);
      const Part<T> by_sign = g > 0 ? zero - size : g < 0 ? zero + size : zero;
      at.put(weight, w == 0 ? by_sign : g != 0 ? moved : at(mean) == 0 ? kept * w : moved);
    });
  }
}

template <class T>
FUNCTION index_t count_items(const Tables<T>& t, index_t stage) {
  return stage == kGather || stage == kSettle ? t.units : t.pieces;
}

template <class T>
FUNCTION void run_item(const Tables<T>& t, index_t stage, index_t item) {
  if (stage == kMeasure) measure(t, item);
  if (stage == kGather) gather(t, item);
  if (stage == kSettle) settle(t, item);
  if (stage == kLookAhead) look_ahead(t, item);
  if (stage == kMeasureDirection) measure_direction(t, item);
  if (stage == kApply) apply(t, item);
}
