// What hiprtc declares for a kernel, on a GPU whose waves have EMULATED_WAVE lanes.
#pragma once

#include <math.h>
#include <string.h>

#include "threads.h"

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((used))
#define threadIdx (Coordinates{unsigned(emulator::thread_index())})
#define blockIdx (Coordinates{emulator::block_index(), emulator::block_group()})
#define gridDim (Coordinates{emulator::block_count()})
#define abort() emulator::fail(message)  // That of fail(), which a GPU would not print.
#define __builtin_nontemporal_load(address) (*(address))
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() emulator::exchange({})
#define __builtin_amdgcn_exp2f exp2f
#define __builtin_amdgcn_rcpf(x) (1.0f / (x))

struct Coordinates {
  unsigned x, y;
};

inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::block_barrier(vote); }
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline void atomicAdd(unsigned* word, unsigned term) { *word += term; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// The other half of a wave may be anywhere in its program, so its bits are made to be wrong.
inline unsigned long long __ballot(int vote) {
  const unsigned long long bits = emulator::ballot(vote), others = ~bits & 0xffffffff;
  if (EMULATED_WAVE == 32) return bits;
  return emulator::thread_index() % 64 < 32 ? bits | others << 32 : bits << 32 | others;
}

inline float __shfl(float x, int lane, int width = EMULATED_WAVE) {
  if (width > EMULATED_WAVE) emulator::fail("a shuffle is wider than the wave");
  const auto* lanes = emulator::exchange({__builtin_bit_cast(unsigned, x)}, width);
  return __builtin_bit_cast(float, lanes[lane % width].words[0]);
}

inline float __shfl_xor(float x, int mask, int width = EMULATED_WAVE) {
  return __shfl(x, emulator::thread_index() % width ^ mask, width);
}

// By the format's definition, and not as the kernels do it. An fnuz format's bias is 2^(bits - 1).
inline float emulate_fnuz(int code, int mantissa_bits) {
  const int steps = 1 << mantissa_bits, exponent = code % 128 / steps, bias = 64 / steps;
  const float size = exponent ? ldexpf(1 + float(code % steps) / steps, exponent - bias)
                              : ldexpf(float(code % steps) / steps, 1 - bias);
  return code == 128 ? NAN : code > 128 ? -size : size;
}

// The nearest code, and of two the even one. The hardware need not saturate, so this does not.
inline int emulate_rounding_to_fnuz(float x, int mantissa_bits) {
  if (!(fabsf(x) <= emulate_fnuz(127, mantissa_bits))) return 128;
  int code = 0;
  for (; code < 127; ++code) {
    const float middle =
        (emulate_fnuz(code, mantissa_bits) + emulate_fnuz(code + 1, mantissa_bits)) / 2;
    if (fabsf(x) < middle || (fabsf(x) == middle && code % 2 == 0)) break;
  }
  return x < 0 && code ? code + 128 : code;
}

#define __builtin_amdgcn_cvt_f32_fp8(word, byte) emulate_fnuz((word) >> 8 * (byte) & 255, 3)
#define __builtin_amdgcn_cvt_f32_bf8(word, byte) emulate_fnuz((word) >> 8 * (byte) & 255, 2)
#define EMULATE_FNUZ_PAIR(a, b, high, bits) \
  ((emulate_rounding_to_fnuz(a, bits) | emulate_rounding_to_fnuz(b, bits) << 8) << 16 * (high))
#define __builtin_amdgcn_cvt_pk_fp8_f32(a, b, old, high) EMULATE_FNUZ_PAIR(a, b, high, 3)
#define __builtin_amdgcn_cvt_pk_bf8_f32(a, b, old, high) EMULATE_FNUZ_PAIR(a, b, high, 2)

// d += a b, where lane l has DEPTH consecutive k's of a[l % 16] and of b[.][l % 16], from
// l / 16 * DEPTH on, and d[l / 16 * 4 + i][l % 16].
template <int DEPTH, class Operand, class Result, class Decode>
Result emulate_mfma(Operand a, Operand b, Result d, Decode element) {
  if (EMULATED_WAVE != 64) emulator::fail("an MFMA needs a wave of 64");
  emulator::Message mine = {};
  memcpy(mine.words, &a, sizeof(a)), memcpy(mine.words + 2, &b, sizeof(b));
  const emulator::Message* lanes = emulator::exchange(mine, 64);
  const int lane = emulator::thread_index() % 64;
  for (int part = 0; part < 4; ++part) {
    memcpy(&b, lanes[16 * part + lane % 16].words + 2, sizeof(b));
    for (int i = 0; i < 4; ++i) {
      memcpy(&a, lanes[16 * part + lane / 16 * 4 + i].words, sizeof(a));
      for (int k = 0; k < DEPTH; ++k) d[i] += element(a, k) * element(b, k);
    }
  }
  return d;
}

#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, d, ...) \
  emulate_mfma<1>(a, b, d, [](float x, int) { return x; })
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, d, ...) \
  emulate_mfma<4>(a, b, d, [](auto x, int k) { return float(x[k]); })
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, d, ...) \
  emulate_mfma<4>(a, b, d,                                      \
                  [](auto x, int k) { return __builtin_bit_cast(float, unsigned(x[k]) << 16); })
