// Types and indexing for every kernel. SCALAR, defined at compile time, names the storage type.
// The 16-bit types are spelled out so that NVRTC needs no header from a CUDA toolkit.

typedef long long index_t;
typedef float float32;
typedef double float64;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

__device__ inline float widen(bfloat16 x) {
  union { unsigned int bits; float value; } wide;
  wide.bits = (unsigned int)x.bits << 16;
  return wide.value;
}

__device__ inline float widen(float16 x) {
  // Shifting the fields into a float's leaves the value short by the exponent biases' difference.
  union { unsigned int bits; float value; } wide;
  wide.bits = (unsigned int)(x.bits & 0x7fff) << 13;
  if ((x.bits & 0x7c00) == 0x7c00) {
    wide.bits |= 0x7f800000u;  // Infinity or NaN.
  } else if ((x.bits & 0x7c00) == 0) {
    wide.value = (float)(x.bits & 0x03ff) / 16777216.0f;  // Subnormal: safe under flush-to-zero.
  } else {
    wide.bits += (127u - 15u) << 23;
  }
  return (x.bits & 0x8000) ? -wide.value : wide.value;
}

typedef SCALAR scalar_t;
typedef decltype(widen(scalar_t())) real_t;  // The type of the arithmetic: float or double.

#define FOR_EACH_INDEX(k, count)                                               \
  for (index_t k = (index_t)blockIdx.x * blockDim.x + threadIdx.x; k < (count); \
       k += (index_t)gridDim.x * blockDim.x)
