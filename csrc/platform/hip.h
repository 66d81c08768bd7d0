// What kernels need of the platform, for HIP. It offers what cuda.h offers.
//
// A "warp" is 32 consecutive threads here too. On CDNA that is half a wave, and the halves may
// take different branches, so every exchange but an MFMA stays within its half.
#pragma once

#define FK_FUNCTION __device__ inline __attribute__((always_inline))
#define FK_UNROLL _Pragma("unroll")
#define FK_NO_UNROLL _Pragma("unroll 1")
#define FK_SHARED(Type, name) __shared__ Type name
#define FK_KERNEL(name, threads, resident_blocks) \
  extern "C" __global__ __launch_bounds__(threads) void name(const Params p)
#define FK_ASSERT_OFFSET(field, bytes) static_assert(__builtin_offsetof(Params, field) == bytes)
#define FK_INFINITY __builtin_inff()

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define FK_MATRIX_TILES "platform/hip_tiles.h"
#endif

using u16 = unsigned short;
using u32 = unsigned;
using Index = long long;

#ifdef __GFX9__
constexpr int WAVE = 64;
#else
constexpr int WAVE = 32;
#endif

#include "platform/one_space.h"

FK_FUNCTION int thread_index() { return threadIdx.x; }
FK_FUNCTION u32 block_index() { return blockIdx.x; }
FK_FUNCTION u32 block_count() { return gridDim.x; }
FK_FUNCTION u32 block_group() { return blockIdx.y; }

FK_FUNCTION void barrier() { __syncthreads(); }
FK_FUNCTION bool barrier_any(bool vote, Votes&) { return __syncthreads_or(vote); }

// A wave runs in step, so this only keeps the compiler from moving loads and stores across it.
FK_FUNCTION void warp_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

FK_FUNCTION u32 ballot(bool vote) { return __ballot(vote) >> (thread_index() % WAVE / 32 * 32); }
FK_FUNCTION float shuffle(float x, int lane) { return __shfl(x, lane, 32); }
FK_FUNCTION float shuffle_xor(float x, int mask) { return __shfl_xor(x, mask, 32); }
FK_FUNCTION void atomic_or(u32* shared, u32 bits) { atomicOr(shared, bits); }
FK_FUNCTION void atomic_add(u32* shared, u32 term) { atomicAdd(shared, term); }

FK_FUNCTION int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
FK_FUNCTION int count_bits(u32 bits) { return __builtin_popcount(bits); }
FK_FUNCTION float inverse_root(float x) { return rsqrtf(x); }
FK_FUNCTION float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FK_FUNCTION float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// AMD's compiler would put sums off until the operands of all are loaded, and spill those.
FK_FUNCTION float computed_here(float x) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// Printing the message would need PCIe atomics, which not every machine has.
FK_FUNCTION void fail([[maybe_unused]] const char* message) { abort(); }

FK_FUNCTION float bits_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
FK_FUNCTION u32 float_as_bits(float x) { return __builtin_bit_cast(u32, x); }
FK_FUNCTION float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
FK_FUNCTION u32 round_to_f16(float x) { return __builtin_bit_cast(u16, _Float16(x)); }

// Only CDNA 3 means the fnuz formats by these instructions. Later GPUs mean the others.
#ifdef __gfx942__
#define FK_FNUZ_INSTRUCTIONS

FK_FUNCTION float fnuz_to_float(u32 bits, bool e5m2) {
  return e5m2 ? __builtin_amdgcn_cvt_f32_bf8(bits, 0) : __builtin_amdgcn_cvt_f32_fp8(bits, 0);
}

FK_FUNCTION u32 round_to_fnuz(float x, bool e5m2) {
  return 0xff & (e5m2 ? __builtin_amdgcn_cvt_pk_bf8_f32(x, x, 0, false)
                      : __builtin_amdgcn_cvt_pk_fp8_f32(x, x, 0, false));
}
#endif

FK_FUNCTION void load_streaming(u32 (&words)[4], const void* address) {
  typedef u32 Vector __attribute__((vector_size(16), may_alias));
  const Vector loaded = __builtin_nontemporal_load(static_cast<const Vector*>(address));
  FK_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = loaded[i];
}

#include "platform/plain.h"
