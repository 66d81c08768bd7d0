// What CUDA has instructions for and other platforms spell out. cuda.h describes each function.
#pragma once
#include "platform/single_launch.h"

FK_FUNCTION float rough_tanh(float x) { return tanhf(x); }

FK_FUNCTION void prefetch_line(GLOBAL const void*) {}

FK_FUNCTION u32 round_to_bf16(float x) {
  const u32 bits = float_as_bits(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FK_FUNCTION u32 round_to_bf16_pair(float low, float high) {
  return round_to_bf16(low) | round_to_bf16(high) << 16;
}

FK_FUNCTION u32 round_to_f16_pair(float low, float high) {
  return round_to_f16(low) | round_to_f16(high) << 16;
}

FK_FUNCTION u32 zip_halves(u32 a, u32 b, bool high) {
  return high ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
}

FK_FUNCTION u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }

// Only named, in code for TENSOR_CORES.
FK_FUNCTION void mma_f16(float* c, const u32 (&a)[4], const u32 (&b)[2]);
FK_FUNCTION void mma_bf16(float* c, const u32 (&a)[4], const u32 (&b)[2]);
FK_FUNCTION u32 fma_f16_pairs(u32 a, u32 b, u32 c);
FK_FUNCTION u32 fma_bf16_pairs(u32 a, u32 b, u32 c);
