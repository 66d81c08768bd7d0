// The steps of lowering/ops/quantisation.py: a block's amax, its scale, and the rounded numbers.
// Constants: FP4, POWER_OF_TWO.
#pragma once
#include "portable/fp8.h"
#include "portable/team.h"

// The larger size. Compared as integers, NaN is above all else, so it is kept.
FK_FUNCTION float amax_of(float amax, float x) {
  const u32 a = float_as_bits(amax), b = float_as_bits(x) & 0x7fffffffu;
  return bits_as_float(a < b ? b : a);
}

template <class T, int N>
FK_FUNCTION float amax_of(float amax, const Pack<T, N>& x) {
  FK_UNROLL
  for (int i = 0; i < N; ++i) amax = amax_of(amax, x[i]);
  return amax;
}

template <int TEAM>
FK_FUNCTION float team_amax(float amax, SHARED float* of_warp) {
  return team_reduce<TEAM>(amax, of_warp, [](float a, float b) { return amax_of(a, b); });
}

struct Scaling {
  Real least_peak;
  GLOBAL const float* given;  // If not null, the scale of every block.
  Index rounding;             // Of a scale: 1 to bfloat16, and 2 to float16.

  FK_FUNCTION float scale(float amax) const {
    if (given) return *given;
    const float exact = amax_of(least_peak.value, amax) / (FP4 ? 6.0f : 448.0f);
    if (rounding) return rounding == 1 ? rounded_to<bf16>(exact) : rounded_to<f16>(exact);
    if (!POWER_OF_TWO || !(exact < FK_INFINITY)) return exact;
    return bits_as_float((float_as_bits(exact) + 0x7fffffu) & 0x7f800000u);
  }
};

// Ties go toward zero, and zero has no sign.
FK_FUNCTION u32 round_to_fp4(float x) {
  const float a = fabsf(x);
  const u32 size =
      (a > 0.25f) + (a > 0.75f) + (a > 1.25f) + (a > 1.75f) + (a > 2.5f) + (a > 3.5f) + (a > 5.0f);
  return size && x < 0.0f ? size | 8 : size;
}

// N consecutive numbers, rounded.
template <int N>
struct Quantised {
  static constexpr int BITS = FP4 ? 4 : 8;
  static_assert(N * BITS % 32 == 0);
  Pack<float, N * BITS / 32> bits;

  // `scaled(i)` is number i over its scale.
  template <class Numbers>
  static FK_FUNCTION Quantised of(const Numbers& scaled) {
    Quantised result = {};
    FK_UNROLL
    for (int i = 0; i < N; i += 2) {
      const u32 pair = FP4 ? round_to_fp4(scaled(i)) | round_to_fp4(scaled(i + 1)) << 4
                           : round_to_e4m3_pair(scaled(i), scaled(i + 1));
      result.bits.words[i * BITS / 32] |= pair << i * BITS % 32;
    }
    return result;
  }

  // Those before `width` are stored. If the row is ALIGNED, that is all of them or none.
  template <bool ALIGNED>
  FK_FUNCTION void store(const Row<u8>& row, Index channel, Index width) const {
    if constexpr (ALIGNED) {
      if (channel < width) store_as(row.data + (channel >> FP4), bits);
    } else {
      FK_UNROLL
      for (int i = 0; i < N; i += 8 / BITS) {
        if (channel + i < width)
          row.data[((channel + i) >> FP4) * row.step] =
              u8(bits.words[i * BITS / 32] >> i * BITS % 32);
      }
    }
  }
};

// Eight numbers of a row, with zeros from `width` on.
template <bool ALIGNED, class T>
FK_FUNCTION Pack<T, 8> load_padded(const Row<const T>& row, Index channel, Index width) {
  if constexpr (ALIGNED) {
    return channel < width ? row.template load<8>(channel) : Pack<T, 8>{};
  } else {
    float values[8];
    FK_UNROLL
    for (int i = 0; i < 8; ++i)
      values[i] = channel + i < width ? row.template load<1>(channel + i)[0] : 0.0f;
    return Pack<T, 8>::of(values);
  }
}
