// UE8M0 scales, as the OCP's microscaling formats define them: 2^(byte - 127), but 255 is NaN.
#pragma once

// A float32 spells both 2^-127 and NaN with the highest bit of its fraction.
constexpr u32 HIGHEST_FRACTION_BIT = 0x00400000u;

FK_FUNCTION u32 ue8m0_float_bits(u32 byte) {
  return byte << 23 | (byte - 1 < 254 ? 0 : HIGHEST_FRACTION_BIT);
}

FK_FUNCTION float ue8m0_value(u32 byte) { return bits_as_float(ue8m0_float_bits(byte)); }

// Whether a float32's exponent is its UE8M0 byte. Zero passes for 2^-127, and infinity for NaN.
FK_FUNCTION bool fits_ue8m0(u32 bits) {
  return !(bits & 0x807fffffu) || bits == HIGHEST_FRACTION_BIT || bits << 1 > 0xff000000u;
}
