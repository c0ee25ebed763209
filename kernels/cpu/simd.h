// Vectors of the widest kind that the compiler's flags allow, and the functions of a gate.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes = kVectorBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
template <class V>
using Scalar = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Reads `count` values, or a whole vector if there are more. The other lanes are zero.
template <class T>
INLINE Vector<T> load(const T* from, Index count = kLanes<T>) {
  Vector<T> values{};
  if (__builtin_expect(count >= kLanes<T>, 1)) {
    std::memcpy(&values, from, sizeof values);
    return values;
  }
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
#elif defined(__AVX2__)
  const auto mask = Vector<int>{0, 4, 8, 12, 16, 20, 24, 28} < int(count * sizeof(T));
  return (Vector<T>)_mm256_maskload_ps((const float*)from, (__m256i)mask);
#else
  Vector<T> some{};
  for (Index lane = 0; lane < count; lane++) some[lane] = from[lane];
  return some;
#endif
}

// Reads as `load` does, on a walk through a long array: the processor alone would stall at each page.
template <class T>
INLINE Vector<T> stream(const T* from, Index count = kLanes<T>) {
  __builtin_prefetch((const void*)((std::uintptr_t)from + 2048));
  return load(from, count);
}

// Writes the first `count` lanes, or all if there are fewer.
template <class T>
INLINE void store(T* to, Vector<T> values, Index count = kLanes<T>) {
  if (__builtin_expect(count >= kLanes<T>, 1)) {
    std::memcpy(to, &values, sizeof values);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)values);
#elif defined(__AVX2__)
  // By halves: AMD's cores take some twenty cycles for a masked store.
  const Index bytes = count * sizeof(T);
  __m128 part = _mm256_castps256_ps128((__m256)values);
  if (bytes & 16) std::memcpy(to, &part, 16), part = _mm256_extractf128_ps((__m256)values, 1);
  if (bytes & 8) _mm_storel_pi((__m64*)((char*)to + (bytes & 16)), part), part = _mm_movehl_ps(part, part);
  if (bytes & 4) _mm_store_ss((float*)((char*)to + (bytes & 24)), part);
#else
  const Vector<T> some = values;
  for (Index lane = 0; lane < count; lane++) to[lane] = some[lane];
#endif
}

// Alternates the lanes of `a` and `b`, from lane `kFirst` on.
template <int kFirst, class V, std::size_t... kLane>
INLINE V zip(V a, V b, std::index_sequence<kLane...>) {
  constexpr int n = sizeof...(kLane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * n)...});
#endif
}

template <class V, int n>
INLINE void transpose(V (&rows)[n]) {
  UNROLL for (int round = 1; round < n; round *= 2) {
    V mixed[n];
    UNROLL for (int i = 0; i < n / 2; i++) {
      mixed[2 * i] = zip<0>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
      mixed[2 * i + 1] = zip<n / 2>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
    }
    UNROLL for (int i = 0; i < n; i++) rows[i] = mixed[i];
  }
}

// Joins the lanes into one, by halves.
template <class V, class Join>
INLINE auto reduced(V values, const Join& join) {
  if constexpr (std::is_floating_point_v<V>) {
    return values;
  } else if constexpr (sizeof(V) == 2 * sizeof(Scalar<V>)) {
    return join(values[0], values[1]);
  } else {
    typename VectorOf<Scalar<V>, sizeof(V) / 2>::type halves[2];
    std::memcpy(halves, &values, sizeof values);
    return reduced(join(halves[0], halves[1]), join);
  }
}

template <class V>
INLINE auto total(V values) {
  return reduced(values, [](auto a, auto b) { return a + b; });
}

template <class V>
INLINE auto highest(V values) {
  return reduced(values, [](auto a, auto b) { return a > b ? a : b; });
}

template <class V>
INLINE V absolute(V x) {
  return x < 0 ? -x : x;
}

template <class V>
INLINE V root(V x) {
  _Pragma("omp simd") for (Index i = 0; i < kLanes<Scalar<V>>; i++) x[i] = std::sqrt(x[i]);
  return x;
}

// NaN passes through.
template <class V>
INLINE V clamp(V x, Scalar<V> low, Scalar<V> high) {
  V below = splat(low), above = splat(high);
#if defined(__x86_64__)
  asm("" : "+v"(below), "+v"(above));  // GCC makes one instruction of each, but not with constants.
#endif
  x = below > x ? below : x;
  return above < x ? above : x;
}

// exp(x) = power * (1 + rest), where `power` is a power of two and |log(1 + rest)| <= log(2) / 2.
template <class V>
struct Exponential {
  V power, rest;

  INLINE explicit Exponential(V x) {
    using T = Scalar<V>;
    constexpr bool single = sizeof(T) == 4;
    using Bits = Vector<std::conditional_t<single, std::uint32_t, std::uint64_t>>;
    constexpr int mantissa = single ? 23 : 52, degree = single ? 7 : 13;
    // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    constexpr T shift = T(3ull << (mantissa - 1)) + (single ? 127 : 1023);
    const V shifted = x * T(1.4426950408889634) + shift, k = shifted - shift;
    const V r = x - k * T(0.693359375) + k * T(2.1219444005469058e-4);  // log 2, in two parts.
    power = (V)((Bits)shifted << mantissa);
    // Two terms at a time, which halves the chain of operations that wait for each other.
    const V square = r * r;
    V series = r * T(inverse_factorial(degree)) + T(inverse_factorial(degree - 1));
    UNROLL for (int n = degree - 2; n > 1; n -= 2)
      series = series * square + (r * T(inverse_factorial(n)) + T(inverse_factorial(n - 1)));
    rest = series * square + r;
  }

  static constexpr INLINE double inverse_factorial(int n) {
    constexpr double factorials[] = {1,    1,     2,      6,       24,       120,       720,
                                     5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800};
    return 1 / factorials[n];
  }
};

template <class V>
INLINE V sigmoid(V x) {
  // At the upper limit the power is infinite, so the result is exactly zero.
  const Exponential<V> e(clamp(-x, -80, sizeof(x[0]) == 4 ? 89 : 710));
  return 1 / (e.power * (e.rest + 1) + 1);
}

template <class V>
INLINE V hyperbolic_tangent(V x) {
  const Exponential<V> e(clamp(x + x, -80, 80));
  const V less_one = e.power * e.rest + (e.power - 1);  // No cancellation near zero.
  return less_one / (less_one + 2);
}
