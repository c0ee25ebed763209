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
//   Held<Record>       a copy of a record, or a reference to it
//   absolute, root     of lanes
//   total(lanes)       the team's sum
//   highest(lanes)     the team's maximum
//   EACH(i, n)         a loop over single numbers that the team shares; `total` adds those up too
//   LEADER             true in one member
//   converge()         returns once all members have come this far
#include "records.h"

// No entry of a free row is held, so `apply` need not look for any.
enum RowKind { kIdle, kMixed, kFree };

FUNCTION double smaller(double a, double b) { return a < b ? a : b; }
FUNCTION double larger(double a, double b) { return a > b ? a : b; }

FUNCTION double faded(double share, double steps) {
  return steps == 0 ? 1 : steps == 1 ? 1 - share : pow(1 - share, steps);
}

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
  T *weight, *momentum, *previous, *average, *lead, *visits, *anchor, *square;
  const T *grad, *scales;
};

// The rows of a piece, which are counted within the gate's gradient.
template <class T>
struct Piece {
  Held<Part<T>> part;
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

  // The steps since the row last had a gradient.
  FUNCTION double gap(index_t row) const {
    return larger(1, part.steps[gate] - part.row_steps[in_weight(row)]);
  }

  // Calls `body` with the row's spans that have a gradient.
  template <class Body>
  FUNCTION void spans(index_t row, const Body& body) const {
    const auto from = [](auto* array, index_t place) { return array ? array + place : array; };
    const index_t own = in_weight(row), start = own * part.columns, left = gate * width(part);
    const Input<T>*const weight = part.weight, *const bias = part.bias;
    const index_t count = part.length && part.length - start < part.columns ? part.length - start : part.columns;
    if (weight->grad)
      body(Span<T>{weight, count, 0, weight->weight + start, part.momentum + start,
                   from(part.previous, start), part.average + start, part.lead + own,
                   part.row_visits + own, from(part.anchor, start), from(part.square, start),
                   weight->grad + in_gradient(row) * part.columns, from(part.scales, left)});
    if (bias && bias->grad)
      body(Span<T>{bias, 1, part.columns, bias->weight + own, part.bias_momentum + own,
                   part.bias_previous + own, part.bias_average + own, part.bias_lead + own, nullptr,
                   nullptr, nullptr, bias->grad + own, part.scales + left + part.columns});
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

FUNCTION double share_of(double count, const Constants& c) {
  return larger(c.FORGETTING / (count + c.FORGETTING - 1), 1 / c.HORIZON);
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
  control.share = share_of(steps, c);
  follow(part.gradient_square[gate], kept, control.share);
  if (!part.square) follow(part.entries[gate], sums.entries, control.share);
  const index_t length = part.length ? part.length : row_count(part) * part.columns;
  const double entries = part.square ? double(length) : part.entries[gate];
  control.rms = sqrt(part.gradient_square[gate] / entries);
  if (part.square) return;

  const double lengths = sqrt(square) * sqrt(sums.mean_square);
  const double cosine = lengths > 0 ? sums.agreement / lengths : 0, agreement = larger(0, cosine);
  const double rate = rate_of(*part.weight), beta = part.weight->momentum;
  T &warmup = part.warmup[gate], &inertia = part.inertia[gate];
  warmup = T(smaller(1, warmup + agreement * agreement + 1 / c.HORIZON));
  inertia = T(smaller(larger(0, inertia - (cosine + c.OVERSHOOT) / c.PATIENCE), -log(c.NEGLIGIBLE)));
  const double slack = exp(double(inertia)), restraint = smaller(1, c.PATIENCE / slack);
  const double fresh = larger((1 - beta) / smaller(slack, c.PATIENCE), 1 / steps);
  const double steady = smaller(1, sums.mean_square / part.gradient_square[gate]);
  const bool vanished = square < c.NEGLIGIBLE * c.NEGLIGIBLE * part.gradient_square[gate];
  control.fresh = fresh, control.lasting = vanished ? 0 : 1 - fresh;
  control.retained = 1 - agreement * larger(0, steady - fresh);
  control.schedule = smaller(1, rate / c.BASE_RATE);
  control.size = restraint * larger(warmup * part.gain[gate], 1 / (steps * sqrt(1 - beta)));
  const double walk = rate * warmup * restraint;
  control.decay = c.DECAY * part.shrinkage * part.decay[gate] * walk * walk * (1 - agreement * agreement);
}

template <class T>
FUNCTION void look_ahead(const Part<T>& part, const Constants& c, Item item) {
  if (part.square) return;
  const Piece<T> piece(part, item);
  Held<Control> control = part.control[item.gate];
  const T clip = T(control.clip), stale = T(c.NEGLIGIBLE * control.rms);
  const bool whole = part.weight->grad && (!part.bias || part.bias->grad);
  const Lanes<T> zero{}, one = zero + 1;
  Lanes<T> square{};
  for (index_t row = piece.first; row < piece.end; row++) {
    T* const plain = part.plain + piece.in_work(row);
    const bool idle = !control.moves || piece.kind(row) == kIdle;
    if (idle || !whole) each<T>(width(part), [&](auto at) { at.put(plain, zero); });
    converge();
    if (idle) continue;
    const double left = faded(control.fresh, piece.gap(row) - 1);
    const T fresh = T(1 - (1 - control.fresh) * left), lasting = T(control.lasting * left);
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

// Returns the largest distance of an entry from its mean. `_update/means.py` says what for.
template <class T>
FUNCTION float lead_of(const Span<T>& s) {
  const Lanes<T> zero{};
  Lanes<T> lead{};
  each<T>(s.count, [&](auto at) {
    const Lanes<T> w = at(s.weight), mean = at(s.average);
    // A plain difference could be fused with the product that gave `w`, and round otherwise.
    const Lanes<T> high = w > mean ? w : mean, low = w > mean ? mean : w;
    const Lanes<T> distance = w == 0 ? zero : mean == 0 ? zero : high - low;
    lead = distance > lead ? distance : lead;
  });
  return float(highest(lead));
}

// Forgets a span's mean if other code has changed the span since its last step.
template <class T>
FUNCTION void restart(const Span<T>& s) {
  const float known = float(*s.lead);
  if (lead_of(s) == known) return;
  each<T>(s.count, [&](auto at) { at.put(s.average, Lanes<T>{}); });
  if (LEADER && s.visits) *s.visits = 0;
  converge();
}

template <class T>
FUNCTION void note_lead(const Span<T>& s) {
  const float lead = lead_of(s);
  if (LEADER) *s.lead = lead;
}

template <class T>
FUNCTION void apply_adam(const Span<T>& s, const Part<T>& part, const Constants& c) {
  Held<Control> control = *part.control;
  const double beta = s.input->momentum, steps = *part.steps, rate = rate_of(*s.input);
  const T fresh = T((1 - beta) / (1 - pow(beta, steps)));
  const T share = T(1 / c.HORIZON / (1 - pow(1 - 1 / c.HORIZON, steps)));
  const T clip = T(control.clip), epsilon = T(c.ADAM_EPSILON * control.rms), stale = T(c.NEGLIGIBLE);
  const T size = T(rate * part.rate_factor), kept = T(1 - rate * s.input->weight_decay);
  const bool is_dense = !s.input->named;
  if (is_dense) restart(s);
  const T visits = is_dense ? *s.visits + 1 : 1, recent = T(share_of(visits, c));
  const Lanes<T> zero{};
  each<T>(s.count, [&](auto at) {
    const Lanes<T> g = clip * at(s.grad), w = at(s.weight);
    const Lanes<T> v = (1 - share) * at(s.square) + share * g * g, spread = root(v) + epsilon;
    const Lanes<T> blend = (1 - fresh) * at(s.momentum) + fresh * g;
    const Lanes<T> m = g != 0 ? blend : w == 0 ? zero : absolute(blend) < stale * spread ? zero : blend;
    at.put(s.momentum, m), at.put(s.square, v);
    at.put(s.weight, kept * w - size * m / spread);
    const Lanes<T> mean = at(s.average) == 0 ? w : at(s.average);
    if (is_dense) at.put(s.average, mean + recent * (w - mean));
  });
  if (!is_dense) return;
  note_lead(s);
  if (LEADER) *s.visits = visits;
}

// What a step does to one row of a block.
template <class T>
struct Row {
  T size, stretch, fresh, decay, anchored, recent, onward;
};

// Advances the row's own state.
template <class T>
FUNCTION Row<T> advance(const Piece<T>& piece, const Control& control, const Constants& c, index_t row) {
  const Part<T>& part = piece.part;
  piece.spans(row, [](const Span<T>& s) { restart(s); });
  const index_t own = piece.in_weight(row);
  const double gap = piece.gap(row), left = faded(control.fresh, gap - 1);
  const double latest = part.row_sums[piece.in_gradient(row)] * control.row_unit;
  const T square = T(faded(control.share, gap) * part.row_square[own] + control.share * latest);
  const T age = T(control.retained * part.row_age[own] + part.aging);
  const T visits = T(control.retained * part.row_visits[own] + 1), damped = square + T(c.ROW_DAMPING);
  converge();
  if (LEADER) {
    part.row_steps[own] = part.steps[piece.gate], part.row_square[own] = square;
    part.row_age[own] = age, part.row_visits[own] = visits;
  }
  Row<T> found;
  const double annealed = 1 + age * control.schedule * control.schedule;
  found.size = part.rate_factor * control.size / (control.rms * sqrt(annealed));
  found.stretch = control.stretch * (part.row_power == 0.5 ? 1 / sqrt(damped) : pow(damped, T(-part.row_power)));
  if (gap > 1) found.stretch *= left + (1 - left) / sqrt(1 - part.weight->momentum);
  found.fresh = 1 - (1 - control.fresh) * left;
  found.decay = control.decay * smaller(gap, 1 / c.ROW_DAMPING) / annealed, found.anchored = 1 - 1 / gap;
  found.recent = share_of(visits, c), found.onward = c.LOOKAHEAD * found.recent / gap;
  return found;
}

template <class T>
FUNCTION void apply(const Part<T>& part, const Constants& c, Item item) {
  const Piece<T> piece(part, item);
  Held<Control> control = part.control[item.gate];
  const bool is_block = control.moves && !part.square;
  const Lanes<T> zero{}, one = zero + 1;
  const T clip = T(control.clip), usual = T(sqrt(double(width(part)))), most_boost = T(sqrt(c.HORIZON));
  Lanes<T> large{};  // With no large input, all decay is alike.
  if (is_block)
    each<T>(width(part), [&](auto at) {
      const Lanes<T> scale = at(part.scales + item.gate * width(part));
      large += scale >= 1 ? zero : scale;
    });
  const bool alike = total(large) == 0;
  for (index_t row = piece.first; row < piece.end; row++) {
    const bool idle = !control.moves || piece.kind(row) == kIdle;
    const Row<T> own = is_block && !idle ? advance(piece, control, c, row) : Row<T>{};
    piece.spans(row, [&](const Span<T>& s) {
      const double rate = rate_of(*s.input);
      const T kept = T(1 - rate * s.input->weight_decay), size = T(rate * own.size);
      if (idle) {
        if (kept == 1) return;
        restart(s);
        each<T>(s.count, [&](auto at) { at.put(s.weight, kept * at(s.weight)); });
        return note_lead(s);
      }
      if (s.square) return apply_adam(s, part, c);
      const T decay = s.column ? 0 : T(own.decay), shrunk = decay / (1 + decay), fresh = T(own.fresh);
      const T along = size * T(own.stretch), recent = T(own.recent);
      const T onward = T(own.onward * smaller(1, rate / c.BASE_RATE));
      const T* const whitened = part.whitened + piece.in_work(row) + s.column;
      const bool is_plain = alike && piece.kind(row) == kFree;
      each<T>(s.count, [&](auto at) {
        const Lanes<T> w = at(s.weight), mean = at(s.average) == 0 ? w : at(s.average);
        const Lanes<T> excess = s.anchor ? w - T(own.anchored) * at(s.anchor) : w, scale = at(s.scales);
        const Lanes<T> bulk = absolute(w) > one ? absolute(w) : one, up = scale < bulk ? scale : bulk;
        Lanes<T> moved = kept * w + onward * (w - mean), counted;
        if (is_plain) {
          counted = moved -= shrunk * excess + along * up * at(whitened);
        } else {
          const Lanes<T> m = at(s.momentum), down = scale < one ? scale : one;
          const Lanes<T> grown = usual * absolute(w), least = grown < one ? grown : one;
          const Lanes<T> fit = down > least ? down : least, most = most_boost * down;
          const Lanes<T> units = up > one ? up : fit;
          const Lanes<T> held = kept * w - size * units * scale * (m + fresh * (clip * at(s.grad) - m));
          const Lanes<T> pull = decay * (fit < most ? fit : most) / down;
          const Lanes<T> free = moved - pull / (1 + pull) * excess - along * units * at(whitened);
          moved = w == at(s.previous) ? held : m == 0 ? held : free;
          counted = w == at(s.previous) ? w : moved;
        }
        at.put(s.previous, w), at.put(s.weight, moved), at.put(s.average, mean + recent * (counted - mean));
      });
      note_lead(s);
    });
  }
}
