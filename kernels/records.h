// What Python hands to native code. `_records.py` reads these declarations and fills the fields by
// name, so each takes a line of its own, and is a pointer, a `long long` or a `double`.
#ifndef KFAC_RECORDS
#define KFAC_RECORDS

template <class T>
struct Rows {               // `[count, matrices, width]`, and the sums that their moments go to.
  const T* data;
  const long long* chosen;  // Null, or which rows to read.
  T* sums;                  // Of v vᵀ, or of its diagonal.
  T* absolute;              // Null, or the sums of |v|.
  T* nonzero;               // Null, or the count of rows that are not zero in all matrices.
  T* lengths;               // For CUDA: `[matrices, count]`, if `wild` or `nonzero` needs them.
  T* columns;               // For CUDA: null, or `[matrices, width + bias, count]` to multiply.
  long long count;
  long long matrices;
  long long width;
  long long down;           // The strides, in values.
  long long across;
  long long bias;           // 1 if each row ends in a one.
  long long is_dense;
  double weight;
  double wild;              // With zero, no row is an outlier.
};

template <class T>
struct Fold {  // A stack of sums, and their running averages. `_averages.py` explains the fields.
  const T* sums;
  T* traces;
  T* average;
  bool* seen;
  bool* also_seen;
  long long matrices;
  long long size;
  long long is_dense;
  long long trace_stride;  // Zero if all matrices go by one trace.
  long long is_relative;
  double divisor;
  double limit;
  double decay;
};

enum Statistic { kLengths, kColumns, kTraces, kForget, kBlend, kMarkSeen };

struct Constants {  // `_constants.py` explains each.
  double FORGETTING;
  double DECAY;
  double OVERSHOOT;
  double PATIENCE;
  double ROW_DAMPING;
  double HORIZON;
  double NEGLIGIBLE;
  double ADAM_EPSILON;
  double BASE_RATE;
  double LOOKAHEAD;
};

template <class T>
struct Input {             // What a step brings for one parameter.
  T* weight;
  const T* grad;           // Null if it has none.
  const long long* named;  // Null, or the rows that a sparse gradient holds. For the CPU only.
  long long named_count;
  const float* rate_at;    // Null, or where the rate is on the device.
  double rate;
  double momentum;
  double weight_decay;
};

struct Sums {  // Over one piece: a few rows of a gate.
  double gradient_square;
  double agreement;  // Gradient times momentum.
  double mean_square;
  double entries;
  double momentum_square;
  double direction_square;
};

struct Control {  // What the stages pass on for one gate.
  double moves;
  double clip;
  double fresh;  // The new gradient's share in the momentum...
  double share;  // ...and in the running squares.
  double lasting;  // The old momentum's share in the new one.
  double rms;
  double size;
  double retained;  // The part of their past that rows keep.
  double schedule;  // The rate over the default one, and 1 at most.
  double decay;
  double stretch;
  double row_unit;  // One over a row's usual square.
};

template <class T>
struct Part {  // A block with its state, or a parameter that has no block.
  const Input<T>* weight;
  const Input<T>* bias;  // Null if there is none.
  long long gates;
  long long rows;     // Of each gate.
  long long columns;  // Without the bias.
  long long length;   // If not zero, the rows are a cut of this many entries, and the last is short.
  double rate_factor;
  double shrinkage;
  double row_power;
  double aging;

  // For each entry.
  T* momentum;
  T* previous;
  T* average;
  T* anchor;  // Null, unless the part is a table.
  T* bias_momentum;
  T* bias_previous;
  T* bias_average;
  T* square;  // Null, unless the part follows Adam.

  // For each row. A part that follows Adam has only `lead` and `row_visits`.
  T* lead;
  T* bias_lead;
  T* row_square;
  T* row_steps;
  T* row_age;
  T* row_visits;

  // For each gate.
  T* steps;
  T* gradient_square;
  T* momentum_square;
  T* direction_square;
  T* entries;
  T* warmup;
  T* inertia;
  const T* gain;
  const T* decay;

  // For each column of each gate.
  const T* scales;

  // Working memory.
  T* plain;  // The matrices before the roots, and after them.
  T* whitened;
  long long gate_stride;  // In those two.
  long long piece_rows;
  Sums* sums;
  Control* control;
  unsigned char* row_kind;
  double* row_sums;  // The squares after the roots.

  // The roots, where the CPU's kernel applies them itself. With a rank, a root is I - VᵀV.
  T* left;
  long long left_stride;  // From gate to gate.
  long long left_rank;
  T* right;
  long long right_stride;
  long long right_rank;
  long long right_is_diagonal;
};

struct Item {  // What one warp takes on: a piece of a gate, or all of it.
  long long part;
  long long gate;
  long long piece;
};

enum Stage { kMeasure, kSettle, kLookAhead, kMeasureDirection, kRescale, kApply };

#endif
