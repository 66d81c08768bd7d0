// Sixteen weights of a row that are a byte each. It offers what plain_weights.h offers.
// Constants: Format, SCALE_K (the weights of a row that share a scale).
#pragma once
#include "portable/narrow.h"

static_assert(VECTOR == 16 && (!TENSOR_CORES || SCALE_K % 64 == 0));

struct Weights {
  static constexpr bool HAS_FACTOR = true, IS_ALWAYS_USUAL = true;
  static constexpr bool IN_PAIRS = is_same<Format, i8> && sizeof(T) == 2;

  struct Source {
    WeightRow row;
    int k;
    Scale only;  // The row's scale, if it has just one.
  };

  u32 words[4];
  Scale scale;

  static FK_FUNCTION Source source(WeightRow row, int k) {
    return {{row.weights + k / 4, row.scales}, k, SCALE_K == WHOLE ? *row.scales : Scale{}};
  }

  static FK_FUNCTION Weights at(const Source& from, int further) {
    Weights vector;
    load_streaming(vector.words, from.row.weights + u32(further) / 4);
    vector.load_scales(from, further);
    return vector;
  }

  FK_FUNCTION void load_scales(const Source& from, int further) {
    scale = SCALE_K == WHOLE ? from.only : from.row.scales[u32(from.k + further) / SCALE_K];
  }

  FK_FUNCTION float operator[](int i) const { return number(i) * factor(); }

  FK_FUNCTION float factor() const { return to_float(scale); }
  FK_FUNCTION bool is_usual() const { return true; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    if (is_same<T, f16> && is_same<Format, e4m3fn>)
      return e4m3_to_f16_pair(u16(words[i / 2] >> i % 2 * 16));
    if constexpr (!IN_PAIRS) return round_pair<T>(number(2 * i), number(2 * i + 1));
    // A byte in the last bits of 1024 is added to it. Of 128 in bfloat16 only seven bits are, and
    // the eighth doubles it.
    const u32 bytes = words[i / 2] >> i % 2 * 8;
    if (is_same<T, f16>)
      return fma_pairs<T>((bytes & 0x00ff00ffu) ^ 0x64806480u, 0x3c003c00u, 0xe480e480u);
    return fma_pairs<T>(mask_and_set(bytes, 0x007f007fu, 0x43004300u), 0x3f803f80u,
                        mask_and_set(bytes, 0x00800080u, 0xc300c300u));
  }
  static FK_FUNCTION constexpr int place(int pair, int member) {
    return IN_PAIRS ? pair / 2 * 4 + pair % 2 + 2 * member : 2 * pair + member;
  }

 private:
  FK_FUNCTION float number(int i) const { return narrow_value<Format>(words[i / 4], i % 4); }
};
