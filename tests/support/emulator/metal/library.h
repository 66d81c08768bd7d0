// Stands in for <metal_stdlib>, with only what Apple's specification lists, and thread_elements().
//
// Clang keeps address spaces apart as Apple's compiler does, which is built on it. `thread` is the
// default one, so as in Metal a method can only be called on a thread's own object.
#pragma once

#include "threads.h"

#define __METAL__ 1
#define __METAL_VERSION__ 320
#define C10_METAL_CONSTEXPR constant constexpr
#define INFINITY __builtin_inff()
#define device __attribute__((opencl_global))
#define threadgroup __attribute__((opencl_local))
#define constant const __attribute__((opencl_constant))
#define kernel extern "C"
#define THREADGROUP_VARIABLE(Type, name)             \
  static_assert(__is_trivially_constructible(Type)); \
  static __attribute__((used)) Type name##_static;   \
  auto& name##_storage = *(threadgroup Type*)&name##_static
typedef _Float16 half;
#define thread
#define fragment "a reserved word"
#define vertex "a reserved word"

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef uint uint4 __attribute__((ext_vector_type(4)));

template <class To, class From>
To as_type(From x) {
  return __builtin_bit_cast(To, x);
}

extern "C" device void* metal_buffer(int index);

namespace attribute {
inline uint thread_index_in_threadgroup() { return emulator::thread_index(); }
inline uint simdgroups_per_threadgroup() { return emulator::block_threads() / 32; }
inline uint3 threadgroup_position_in_grid() {
  return uint3{emulator::block_index(), emulator::block_group(), 0};
}
inline uint3 threadgroups_per_grid() { return uint3{emulator::block_count(), 0, 0}; }
}  // namespace attribute

namespace metal {

template <class T, int N>
using vec = T __attribute__((ext_vector_type(N)));

template <class T, unsigned long N>
struct array;

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags) { emulator::block_barrier(false); }
inline void simdgroup_barrier(mem_flags) { emulator::exchange({}); }

struct simd_vote {
  typedef ulong vote_t;
  vote_t bits;
  explicit operator vote_t() const { return bits; }
};

inline simd_vote simd_ballot(bool vote) { return {emulator::ballot(vote)}; }

inline float simd_shuffle(float x, ushort lane) {
  const emulator::Message* lanes = emulator::exchange({as_type<uint>(x)});
  return lane < 32 ? as_type<float>(lanes[lane].words[0]) : __builtin_nanf("");
}

inline float simd_shuffle_xor(float x, ushort mask) {
  return simd_shuffle(x, emulator::thread_index() % 32 ^ mask);
}

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
  T value;
};
using atomic_uint = atomic<uint>;

inline uint atomic_fetch_add_explicit(device atomic_uint* x, uint term, memory_order) {
  return (x->value += term) - term;
}
inline void atomic_fetch_add_explicit(threadgroup atomic_uint* x, uint term, memory_order) {
  x->value += term;
}
inline void atomic_fetch_or_explicit(threadgroup atomic_uint* x, uint bits, memory_order) {
  x->value |= bits;
}

inline uint ctz(uint x) { return x ? __builtin_ctz(x) : 32; }
inline uint popcount(uint x) { return __builtin_popcount(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float floor(float x) { return __builtin_floorf(x); }
inline float rint(float x) { return __builtin_rintf(x); }
inline float fabs(float x) { return __builtin_fabsf(x); }
inline float fmax(float x, float y) { return __builtin_fmaxf(x, y); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline float atan2(float y, float x) { return __builtin_atan2f(y, x); }
inline float fmod(float x, float y) { return __builtin_fmodf(x, y); }
inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
}  // namespace precise

struct simdgroup_float8x8 {
  float elements[2];
  float* thread_elements() { return elements; }
};

// A quad of lanes has a block of 2 x 4, two quads one of 4 x 4, and those blocks lie row by row.
inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a,
                                          simdgroup_float8x8 b, simdgroup_float8x8 c) {
  const emulator::Message* lanes =
      emulator::exchange({as_type<uint>(a.elements[0]), as_type<uint>(a.elements[1]),
                          as_type<uint>(b.elements[0]), as_type<uint>(b.elements[1])});
  const auto at = [=](int operand, int row, int column) {
    const int lane = (row / 4 * 2 + column / 4) * 8 + row % 4 * 2 + column % 4 / 2;
    return as_type<float>(lanes[lane].words[2 * operand + column % 2]);
  };
  const int lane = emulator::thread_index() % 32, quad = lane / 4;
  const int row = (quad & 4) + lane / 2 % 4, column = (quad & 2) * 2 + lane % 2 * 2;
  for (int i = 0; i < 2; ++i) {
    for (int k = 0; k < 8; ++k) c.elements[i] += at(0, row, k) * at(1, k, column + i);
  }
  d = c;
}

}  // namespace metal
