// Two factors in bfloat16 in the place of one float. One instruction multiplies both, so a product
// of such pairs is half as deep. Any two terms of a sum can be partners.
#pragma once

#include "simd.h"

#if defined(__AVX512F__)
#include <cpuid.h>

template <class T>
constexpr bool kCanPair = std::is_same_v<T, float>;

// Whether the processor has the instruction, and is AMD's: only there is it known to be faster.
inline bool pairs_pay() {
  static const bool pays = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx &&
           __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
  }();
  return pays;
}
#else
template <class T>
constexpr bool kCanPair = false;
bool pairs_pay();
#endif

// Reads as `load` does. With `kPairs`, each lane also gets the value that lies `partner` further on.
template <bool kPairs, class T>
INLINE Vector<T> load_factors(const T* from, [[maybe_unused]] Index partner, Index count = kLanes<T>) {
  if constexpr (kPairs) {
    using Bits = Vector<std::uint32_t>;
    const auto rounded = [](Vector<T> x) { return x == x ? (Bits)x + 0x7fff + ((Bits)x >> 16 & 1) : ~Bits{}; };
    return (Vector<T>)(rounded(load(from, count)) >> 16 | (rounded(load(from + partner, count)) & 0xffff0000));
  } else {
    return load(from, count);
  }
}

template <bool kPairs, class V>
INLINE V add_product(V sum, V left, V right) {
  if constexpr (!kPairs) return sum + left * right;
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#endif
  return sum;
}
