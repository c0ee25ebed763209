// The default update but for its products with the roots. `_update/stages.py` is its twin, and
// the place to read first.
//
// One source serves the CPU and CUDA. A stage takes one item at a time, in a team: a thread's vector
// lanes, or a warp. The including file defines `index_t` and:
//
//   FUNCTION           the qualifiers of a function
//   Lanes<T>           what a member holds at once: a vector, or one number
//   each<T>(n, body)   calls `body(at)` for the lanes of [0, n) that fall to this member. `at(array)`
//                      reads them, with zeros past the end, and `at.put(array, lanes)` writes them
//   absolute, root     of lanes
//   total(lanes)       the team's sum
//   EACH(i, n)         a loop over single numbers that the team shares; `total` adds those up too
//   LEADER             true in one member
//   converge()         returns once all members have come this far
#include "records.h"

// No entry of a free row is held, so `apply` need not look for any.
enum RowKind { kIdle, kMixed, kFree };

FUNCTION double smaller(double a, double b) { return a < b ? a : b; }
FUNCTION double larger(double a, double b) { return a > b ? a : b; }

template <class T>
FUNCTION double rate_of(const Input<T>& input) {
  return input.rate_at ? *input.rate_at : input.rate;
}

template <class T>
FUNCTION index_t row_count(const Part<T>& part) {
  return part.weight->named ? part.weight->named_count : part.rows;
}

template <class T>
FUNCTION index_t piece_count(const Part<T>& part) {
  return (row_count(part) + part.piece_rows - 1) / part.piece_rows;
}

template <class T>
FUNCTION index_t width(const Part<T>& part) {
  return part.columns + (part.bias != nullptr);
}

template <class T>
FUNCTION Sums* gate_sums(const Part<T>& part, index_t gate) {
  return part.sums + gate * piece_count(part);
}

// One row of a weight, or the entry of the bias that goes with it.
template <class T>
struct Span {
  const Input<T>* input;
  index_t count, column;
  T *weight, *momentum, *previous, *square;
  const T *grad, *scales;
};

// The rows of a piece, which are counted within the gate's gradient.
template <class T>
struct Piece {
  const Part<T> part;
  const index_t gate, first, end;

  FUNCTION Piece(const Part<T>& whole, Item item)
      : part(whole),
        gate(item.gate),
        first(item.piece * whole.piece_rows),
        end(first + whole.piece_rows < row_count(whole) ? first + whole.piece_rows : row_count(whole)) {}

  FUNCTION index_t in_gradient(index_t row) const { return gate * part.rows + row; }
  FUNCTION index_t in_weight(index_t row) const {
    return part.weight->named ? part.weight->named[row] : in_gradient(row);
  }
  FUNCTION index_t in_work(index_t row) const { return gate * part.gate_stride + row * width(part); }
  FUNCTION unsigned char& kind(index_t row) const { return part.row_kind[in_gradient(row)]; }

  // Calls `body` with the row's spans that have a gradient.
  template <class Body>
  FUNCTION void spans(index_t row, const Body& body) const {
    const auto from = [](auto* array, index_t place) { return array ? array + place : array; };
    const index_t own = in_weight(row), start = own * part.columns, left = gate * width(part);
    const Input<T>*const weight = part.weight, *const bias = part.bias;
    if (weight->grad)
      body(Span<T>{weight, part.columns, 0, weight->weight + start, part.momentum + start,
                   from(part.previous, start), from(part.square, start),
                   weight->grad + in_gradient(row) * part.columns, from(part.scales, left)});
    if (bias && bias->grad)
      body(Span<T>{bias, 1, part.columns, bias->weight + own, part.bias_momentum + own,
                   part.bias_previous + own, nullptr, bias->grad + own,
                   part.scales + left + part.columns});
  }
};

template <class T>
FUNCTION void measure(const Part<T>& part, Item item) {
  const Piece<T> piece(part, item);
  const Lanes<T> zero{}, one = zero + 1;
  Lanes<T> square{}, agreement{}, mean_square{}, entries{};
  for (index_t row = piece.first; row < piece.end; row++) {
    Lanes<T> own_mean{}, own_entries{};
    piece.spans(row, [&](const Span<T>& s) {
      if (s.square) {
        each<T>(s.count, [&](auto at) { square += at(s.grad) * at(s.grad); });
        return;
      }
      each<T>(s.count, [&](auto at) {
        const Lanes<T> scale = at(s.scales), g = scale * at(s.grad), m = scale * at(s.momentum);
        square += g * g, agreement += g * m, own_mean += m * m, own_entries += g != 0 ? one : zero;
      });
    });
    const bool idle = !part.square && total(own_entries) == 0;
    if (LEADER) piece.kind(row) = idle ? kIdle : kMixed;
    if (!idle) mean_square += own_mean, entries += own_entries;
  }
  Sums sums{};
  sums.gradient_square = total(square), sums.agreement = total(agreement);
  sums.mean_square = total(mean_square), sums.entries = total(entries);
  if (LEADER) gate_sums(part, item.gate)[item.piece] = sums;
}

template <class T>
FUNCTION Sums gate_total(const Part<T>& part, index_t gate) {
  Sums sums{};
  EACH(i, piece_count(part)) {
    const Sums own = gate_sums(part, gate)[i];
    sums.gradient_square += own.gradient_square, sums.agreement += own.agreement;
    sums.mean_square += own.mean_square, sums.entries += own.entries;
    sums.momentum_square += own.momentum_square, sums.direction_square += own.direction_square;
  }
  sums.gradient_square = total(sums.gradient_square), sums.agreement = total(sums.agreement);
  sums.mean_square = total(sums.mean_square), sums.entries = total(sums.entries);
  sums.momentum_square = total(sums.momentum_square);
  sums.direction_square = total(sums.direction_square);
  return sums;
}

template <class T>
FUNCTION void follow(T& average, double value, double share) {
  average = T(average > 0 ? (1 - share) * average + share * value : value);
}

template <class T>
FUNCTION void settle(const Part<T>& part, const Constants& c, index_t gate) {
  const Sums sums = gate_total(part, gate);
  const double square = sums.gradient_square;
  if (!LEADER) return;
  Control& control = part.control[gate] = Control{};
  if (!(square > 0 && square - square == 0)) return;
  const double usual = part.gradient_square[gate];
  const double ratio = smaller(c.FORGETTING * (part.steps[gate] + 1), c.HORIZON);
  if (part.steps[gate] == 1 && ratio * square < usual) part.steps[gate] = 0;
  const double steps = part.steps[gate] += 1;
  const double kept = usual > 0 ? smaller(square, ratio * usual) : square;
  control.moves = 1, control.clip = sqrt(kept / square);
  control.share = larger(c.FORGETTING / (steps + c.FORGETTING - 1), 1 / c.HORIZON);
  follow(part.gradient_square[gate], kept, control.share);
  if (!part.square) follow(part.entries[gate], sums.entries, control.share);
  const double entries = part.square ? double(row_count(part) * part.columns) : part.entries[gate];
  control.rms = sqrt(part.gradient_square[gate] / entries);
  if (part.square) return;

  const double lengths = sqrt(square) * sqrt(sums.mean_square);
  const double cosine = lengths > 0 ? sums.agreement / lengths : 0, agreement = larger(0, cosine);
  const double rate = rate_of(*part.weight), boldness = smaller(1, rate / c.BASE_RATE);
  T &warmup = part.warmup[gate], &age = part.age[gate], &inertia = part.inertia[gate];
  warmup = T(smaller(1, warmup + agreement * agreement + 1 / c.HORIZON));
  age += T(boldness * boldness * part.aging);
  inertia = T(smaller(larger(0, inertia - (cosine + c.OVERSHOOT) / c.PATIENCE), -log(c.NEGLIGIBLE)));
  const double slack = exp(double(inertia));
  control.size = warmup / sqrt(1.0 + age) * smaller(1, c.PATIENCE / slack);
  control.fresh = larger((1 - part.weight->momentum) / smaller(slack, c.PATIENCE), 1 / steps);
  control.lasting = square < c.NEGLIGIBLE * c.NEGLIGIBLE * part.gradient_square[gate] ? 0 : 1 - control.fresh;
  const double size = rate * control.size;
  control.decay = c.DECAY * part.shrinkage * part.decay[gate] * size * size;
}

template <class T>
FUNCTION void look_ahead(const Part<T>& part, const Constants& c, Item item) {
  if (part.square) return;
  const Piece<T> piece(part, item);
  const Control control = part.control[item.gate];
  const T clip = T(control.clip), fresh = T(control.fresh), lasting = T(control.lasting);
  const T stale = T(c.NEGLIGIBLE * control.rms);
  const bool whole = part.weight->grad && (!part.bias || part.bias->grad);
  const Lanes<T> zero{}, one = zero + 1;
  Lanes<T> square{};
  for (index_t row = piece.first; row < piece.end; row++) {
    T* const plain = part.plain + piece.in_work(row);
    const bool idle = !control.moves || piece.kind(row) == kIdle;
    if (idle || !whole) each<T>(width(part), [&](auto at) { at.put(plain, zero); });
    converge();
    if (idle) continue;
    Lanes<T> free{};
    piece.spans(row, [&](const Span<T>& s) {
      each<T>(s.count, [&](auto at) {
        const Lanes<T> g = clip * at(s.grad), w = at(s.weight), scale = at(s.scales);
        const Lanes<T> blend = lasting * at(s.momentum) + fresh * g;
        const Lanes<T> m = g != 0 ? blend : w == 0 ? zero : absolute(scale * blend) < stale ? zero : blend;
        const Lanes<T> is_free = w == at(s.previous) ? zero : m == 0 ? zero : one;
        const Lanes<T> ahead = is_free * scale * (m + fresh * (g - m));
        at.put(s.momentum, m), at.put(plain + s.column, ahead);
        square += ahead * ahead, free += is_free;
      });
    });
    if (total(free) == width(part) && LEADER) piece.kind(row) = kFree;
  }
  const double sum = total(square);
  if (LEADER) gate_sums(part, item.gate)[item.piece].momentum_square = sum;
}

template <class T>
FUNCTION void measure_direction(const Part<T>& part, Item item) {
  if (part.square || !part.control[item.gate].moves) return;
  const Piece<T> piece(part, item);
  double sum = 0;
  for (index_t row = piece.first; row < piece.end; row++) {
    if (piece.kind(row) == kIdle) continue;
    const T* const whitened = part.whitened + piece.in_work(row);
    Lanes<T> square{};
    each<T>(width(part), [&](auto at) { square += at(whitened) * at(whitened); });
    const double own = total(square);
    if (LEADER) part.row_sums[piece.in_gradient(row)] = own;
    sum += own;
  }
  if (LEADER) gate_sums(part, item.gate)[item.piece].direction_square = sum;
}

template <class T>
FUNCTION void rescale(const Part<T>& part, index_t gate) {
  Control& control = part.control[gate];
  if (part.square || !control.moves) return;
  const Sums sums = gate_total(part, gate);
  if (!LEADER) return;
  follow(part.momentum_square[gate], sums.momentum_square, control.share);
  follow(part.direction_square[gate], sums.direction_square, control.share);
  const double most = (1 - part.weight->momentum) * part.gradient_square[gate];
  const double before = smaller(part.momentum_square[gate], most), after = part.direction_square[gate];
  control.decay *= smaller(sums.momentum_square / part.gradient_square[gate], control.fresh);
  control.stretch = after > 0 ? sqrt(before / after) : 0;
  control.row_unit = after > 0 ? part.entries[gate] / (after * double(width(part))) : 0;
}

template <class T>
FUNCTION void apply_adam(const Span<T>& s, const Part<T>& part, const Constants& c) {
  const Control control = *part.control;
  const double beta = s.input->momentum, steps = *part.steps, rate = rate_of(*s.input);
  const T fresh = T((1 - beta) / (1 - pow(beta, steps)));
  const T share = T(1 / c.HORIZON / (1 - pow(1 - 1 / c.HORIZON, steps)));
  const T clip = T(control.clip), epsilon = T(c.ADAM_EPSILON * control.rms), stale = T(c.NEGLIGIBLE);
  const T size = T(rate * part.rate_factor), kept = T(1 - rate * s.input->weight_decay);
  const Lanes<T> zero{};
  each<T>(s.count, [&](auto at) {
    const Lanes<T> g = clip * at(s.grad), w = at(s.weight);
    const Lanes<T> v = (1 - share) * at(s.square) + share * g * g, spread = root(v) + epsilon;
    const Lanes<T> blend = (1 - fresh) * at(s.momentum) + fresh * g;
    const Lanes<T> m = g != 0 ? blend : w == 0 ? zero : absolute(blend) < stale * spread ? zero : blend;
    at.put(s.momentum, m), at.put(s.square, v), at.put(s.weight, kept * w - size * m / spread);
  });
}

template <class T>
FUNCTION void apply(const Part<T>& part, const Constants& c, Item item) {
  const Piece<T> piece(part, item);
  const Control control = part.control[item.gate];
  const T clip = T(control.clip), fresh = T(control.fresh), steps = part.steps[item.gate];
  const bool is_block = control.moves && !part.square;
  const double unit = is_block ? part.rate_factor * part.gain[item.gate] * control.size / control.rms : 0;
  const Lanes<T> zero{}, one = zero + 1;
  const T usual = T(sqrt(double(width(part)))), most_boost = T(sqrt(c.HORIZON));
  Lanes<T> large{};  // With no large input, the units are the scales, and all decay is alike.
  if (is_block)
    each<T>(width(part), [&](auto at) {
      const Lanes<T> scale = at(part.scales + item.gate * width(part));
      large += scale >= 1 ? zero : scale;
    });
  const bool alike = total(large) == 0;
  for (index_t row = piece.first; row < piece.end; row++) {
    const bool idle = !control.moves || piece.kind(row) == kIdle;
    double decay = control.decay;
    T stretch = T(control.stretch);
    if (is_block && !idle) {
      T &last = part.row_steps[piece.in_weight(row)], &average = part.row_square[piece.in_weight(row)];
      const double gap = steps - last, share = control.share;
      const double own = part.row_sums[piece.in_gradient(row)] * control.row_unit;
      const T square = T((gap == 1 ? 1 - share : pow(1 - share, gap)) * average + share * own);
      const T damped = square + T(c.ROW_DAMPING);
      stretch *= part.row_power == 0.5 ? 1 / sqrt(damped) : pow(damped, T(-part.row_power));
      decay *= smaller(gap, c.HORIZON);
      converge();
      if (LEADER) last = steps, average = square;
    }
    piece.spans(row, [&](const Span<T>& s) {
      const double rate = rate_of(*s.input);
      const T kept = T(1 - rate * s.input->weight_decay), size = T(rate * unit);
      if (idle) {
        if (kept != 1) each<T>(s.count, [&](auto at) { at.put(s.weight, kept * at(s.weight)); });
        return;
      }
      if (s.square) return apply_adam(s, part, c);
      const T shrink = s.column ? 0 : T(decay), shrunk = kept / (1 + shrink), along = size * stretch;
      const T* const whitened = part.whitened + piece.in_work(row) + s.column;
      if (alike && piece.kind(row) == kFree) {
        each<T>(s.count, [&](auto at) {
          const Lanes<T> w = at(s.weight);
          at.put(s.previous, w), at.put(s.weight, shrunk * w - along * at(whitened) * at(s.scales));
        });
        return;
      }
      each<T>(s.count, [&](auto at) {
        const Lanes<T> w = at(s.weight), m = at(s.momentum), scale = at(s.scales);
        const Lanes<T> own = usual * absolute(w), least = own < one ? own : one;
        const Lanes<T> units = scale > least ? scale : least;
        const Lanes<T> ahead = scale * (m + fresh * (clip * at(s.grad) - m));
        const Lanes<T> held = kept * w - size * units * ahead;
        const Lanes<T> most = most_boost * scale, boosted = units < most ? units : most;
        const Lanes<T> decayed = alike ? shrunk * w : kept * w / (1 + shrink * boosted / scale);
        const Lanes<T> free = decayed - along * units * at(whitened);
        at.put(s.weight, w == at(s.previous) ? held : m == 0 ? held : free), at.put(s.previous, w);
      });
    });
  }
}
