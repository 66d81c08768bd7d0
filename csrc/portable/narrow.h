// Numbers of a byte or less, and their scales. As a format, u8 stands for pairs of 4-bit floats; as
// a scale, for a power of two.
#pragma once
#include "portable/fp8.h"
#include "portable/mxfp4.h"

template <class Format>
constexpr int NUMBER_BITS = is_same<Format, u8> ? 4 : 8;

// Number i of those in a word.
template <class Format>
FK_FUNCTION float narrow_value(u32 word, int i) {
  if (is_same<Format, u8>) return mxfp4_value(word, i, 127);
  if (is_same<Format, e4m3fn>) return e4m3_value(word, i);
  // As the last bits of a float, since a conversion runs at a quarter of the rate.
  return bits_as_float(0x4b000000u | ((word ^ 0x80808080u) >> 8 * i & 0xff)) - 8388736.0f;
}

FK_FUNCTION float to_float(u8 exponent) { return ue8m0_value(exponent); }
