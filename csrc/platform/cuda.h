// What kernels need of the platform, for CUDA. Assembly stays here and in hopper/.
// A "warp" is 32 consecutive threads.
#pragma once

#define FK_FUNCTION __device__ __forceinline__
#define FK_UNROLL _Pragma("unroll")
#define FK_NO_UNROLL _Pragma("unroll 1")
#define FK_SHARED(Type, name) __shared__ Type name
#define FK_KERNEL(name, threads, resident_blocks) \
  extern "C" __global__ __launch_bounds__(        \
      threads, resident_blocks) void name(const __grid_constant__ Params p)
#define FK_ASSERT_OFFSET(field, bytes) static_assert(__INTADDR__(&((Params*)0)->field) == bytes)
#define FK_INFINITY __int_as_float(0x7f800000)

using u16 = unsigned short;
using u32 = unsigned;
using Index = long long;

#include "platform/one_space.h"

FK_FUNCTION int thread_index() { return threadIdx.x; }
FK_FUNCTION u32 block_index() { return blockIdx.x; }
FK_FUNCTION u32 block_count() { return gridDim.x; }
FK_FUNCTION u32 block_group() { return blockIdx.y; }

#define FK_LARGE_SHARED(Type, name)                             \
  static_assert(sizeof(Type) <= 227 * 1024);                    \
  extern __shared__ __align__(1024) unsigned char all_shared[]; \
  Type& name = *reinterpret_cast<Type*>(all_shared)

FK_FUNCTION u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

FK_FUNCTION void barrier() { __syncthreads(); }
FK_FUNCTION void warp_barrier() { __syncwarp(); }
FK_FUNCTION bool barrier_any(bool vote, Votes&) { return __syncthreads_or(vote); }
FK_FUNCTION u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
FK_FUNCTION float shuffle(float x, int lane) { return __shfl_sync(~0u, x, lane); }
FK_FUNCTION float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
FK_FUNCTION void atomic_or(u32* shared, u32 bits) { atomicOr(shared, bits); }
FK_FUNCTION void atomic_add(u32* shared, u32 term) { atomicAdd(shared, term); }
// Returns the counter, and adds one; after `last` comes 0.
FK_FUNCTION u32 take_ticket(u32* counter, u32 last) { return atomicInc(counter, last); }

FK_FUNCTION int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
FK_FUNCTION int count_bits(u32 bits) { return __popc(bits); }
FK_FUNCTION float inverse_root(float x) { return rsqrtf(x); }

#define FK_APPROXIMATE(name, instruction)      \
  FK_FUNCTION float name(float x) {            \
    asm(instruction ".f32 %0, %0;" : "+f"(x)); \
    return x;                                  \
  }

FK_APPROXIMATE(fast_exp2, "ex2.approx.ftz")
FK_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
FK_APPROXIMATE(rough_tanh, "tanh.approx")  // Good to 11 bits; the others to 22.

// Keeps a compiler from putting off the work that gives `x`. NVIDIA's needs no telling.
FK_FUNCTION float computed_here(float x) { return x; }

// Stops the program with a device-side assertion, as PyTorch's own index checks do.
FK_FUNCTION void fail(const char* message) { __assertfail(message, "fusedk", 0, "kernel", 1); }

FK_FUNCTION float bits_as_float(u32 bits) { return __uint_as_float(bits); }
FK_FUNCTION u32 float_as_bits(float x) { return __float_as_uint(x); }

FK_FUNCTION float f16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// These round two floats to nearest even, and put the first in the low half of the word.
FK_FUNCTION u32 round_to_f16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

FK_FUNCTION u32 round_to_bf16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// a b + c for each of two numbers, rounded once. Subnormal numbers are kept.
#define FK_FMA_PAIRS(type)                                             \
  asm("fma.rn." type "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); \
  return a

FK_FUNCTION u32 fma_f16_pairs(u32 a, u32 b, u32 c) { FK_FMA_PAIRS("f16"); }
FK_FUNCTION u32 fma_bf16_pairs(u32 a, u32 b, u32 c) { FK_FMA_PAIRS("bf16"); }

#if __CUDA_ARCH__ >= 890
#define FK_E4M3_INSTRUCTIONS

FK_FUNCTION u32 e4m3_to_f16_pair(u16 pair) {
  u32 bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pair));
  return bits;
}

FK_FUNCTION u16 round_to_e4m3_pair(float low, float high) {
  u16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

// The low halves of two words as one word, or with `high` their high halves.
FK_FUNCTION u32 zip_halves(u32 a, u32 b, bool high) {
  return __byte_perm(a, b, high ? 0x7632 : 0x5410);
}

// (x & mask) | bits. With two constants, the compiler would take two instructions.
FK_FUNCTION u32 mask_and_set(u32 x, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

// Sixteen bytes that are read only once. Unlike ld.global.nc, the assembler keeps this load on
// its side of wait_for_predecessors().
FK_FUNCTION void load_streaming(u32 (&words)[4], const void* address) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address)
               : "memory");
}

FK_FUNCTION void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FK_FUNCTION void prefetch_nearest(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

#define FK_VECTOR_STORE
FK_FUNCTION void store_vector(void* address, const u32* words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// c[16 x 8] += a[16 x 16] b[16 x 8], held by a warp. With g = lane / 4 and t = lane % 4:
//   a[0], a[2]: row g, columns 2t, 2t+1 and 2t+8, 2t+9      a[1], a[3]: the same of row g + 8
//   b[0], b[1]: column g, rows 2t, 2t+1 and 2t+8, 2t+9
//   c[0], c[1]: row g, columns 2t, 2t+1                     c[2], c[3]: the same of row g + 8
#define FK_MMA(k, type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type             \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

FK_FUNCTION void mma_f16(float* c, const u32 (&a)[4], const u32 (&b)[2]) { FK_MMA(16, "f16"); }
FK_FUNCTION void mma_bf16(float* c, const u32 (&a)[4], const u32 (&b)[2]) { FK_MMA(16, "bf16"); }

// The same, where each word is one float32 whose low 13 bits are ignored, or four e4m3 numbers.
// The latter needs compute capability 8.9.
FK_FUNCTION void mma_tf32(float* c, const u32 (&a)[4], const u32 (&b)[2]) { FK_MMA(8, "tf32"); }
FK_FUNCTION void mma_e4m3(float* c, const u32 (&a)[4], const u32 (&b)[2]) { FK_MMA(32, "e4m3"); }

#if __CUDA_ARCH__ >= 900
#include "hopper/cluster.h"
#include "hopper/counters.h"
#include "hopper/dependent_launch.h"
#else
#include "platform/single_launch.h"
#endif
