// MXFP4: four-bit numbers, the even one in a byte's low half, and a power of two for each 32.
#pragma once
#include "portable/ue8m0.h"

constexpr int MXFP4_BLOCK = 32;

// Scales lie in memory as their blocks do, so a block's address leads to its scale's.
struct Mxfp4Scales {
  GLOBAL const int* first_block;
  GLOBAL const u8* first_scale;

  FK_FUNCTION GLOBAL const u8* of(GLOBAL const int* block) const {
    return first_scale + ((block - first_block) >> 2);
  }
};

// Number i of a word's eight.
FK_FUNCTION float mxfp4_value(u32 word, int i, u32 scale) {
  const u32 size = word >> 4 * i & 7, sign = word >> 4 * i & 8;
  const u32 bits = size < 2 ? size * 0x3f000000u : (size + 252) << 22;
  return bits_as_float(bits | sign << 28) * ue8m0_value(scale);
}

// Up to this, a scale times 2^126 is still a bfloat16.
constexpr u32 MXFP4_MODEST_SCALE = 128;

// Numbers i and i + 4 as a pair of bfloat16, for tensor cores.
//
// One product puts each number's sign, and its other three bits, where a bfloat16 has its sign and
// the border of exponent and fraction. That is the number times 2^-126, even where it is 0.5.
template <bool MODEST>
FK_FUNCTION u32 mxfp4_pair(u32 word, int i, u32 scale) {
  const auto powers = [](u32 exponent) { return exponent * 0x00800080u; };
  const u32 bytes = i < 2 ? word : word >> 8;
  const u32 spread = i % 2 ? (bytes & 0x00f000f0u) * 0x104u : (bytes & 0x000f000fu) * 0x1040u;
  const u32 tiny = spread & 0x81c081c0u;
  if (MODEST) return fma_pairs<bf16>(tiny, powers(scale + 126));
  const u32 factor = ue8m0_float_bits(scale);
  return fma_pairs<bf16>(fma_pairs<bf16>(tiny, powers(127 + 126)), factor | factor >> 16);
}
