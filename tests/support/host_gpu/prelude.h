// What the kernels need of metal_stdlib and of CUDA, for a compiler that has neither.
#ifdef __OPENCL_CPP_VERSION__  // only type-checked: OpenCL has address spaces, as Metal does
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#else
#define device
#define constant
typedef _Float16 half;
#endif

typedef __SIZE_TYPE__ size_t;
typedef __UINT64_TYPE__ uint64_t;
typedef half float16_t;
struct uint3 { unsigned x, y, z; };

// As in Metal, a bfloat widens by itself but is never made from a float unasked.
struct bfloat16_t {
  unsigned short bits;
  explicit bfloat16_t(float x) {
    unsigned word = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // ties to even
  }
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

#ifdef CUDA
static uint3 blockIdx, blockDim, threadIdx;
#define expf __builtin_expf
#else
namespace metal { namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
} }
using namespace metal;
#endif

// Reserved in Metal, so a kernel must not use them as names.
#pragma GCC poison thread threadgroup vertex fragment sampler ray_data object_data double
