// One block of a row of MXFP4 weights. It offers what plain_weights.h offers.
#pragma once
#include "portable/mxfp4.h"

static_assert(VECTOR == MXFP4_BLOCK);

struct Weights {
  static constexpr bool HAS_FACTOR = false, IS_ALWAYS_USUAL = false;
  using Source = WeightRow;

  u32 words[4], scale;

  static FK_FUNCTION Source source(WeightRow row, int k) {
    return {row.weights + k / 8, row.scales + k / MXFP4_BLOCK};
  }

  static FK_FUNCTION Weights at(const Source& from, int further) {
    Weights block;
    load_streaming(block.words, from.weights + u32(further) / 8);
    block.load_scales(from, further);
    return block;
  }

  FK_FUNCTION void load_scales(const Source& from, int further) {
    scale = from.scales[u32(further) / MXFP4_BLOCK];
  }

  FK_FUNCTION float operator[](int i) const { return mxfp4_value(words[i / 8], i % 8, scale); }

  FK_FUNCTION float factor() const { return 1.0f; }
  FK_FUNCTION bool is_usual() const { return scale <= MXFP4_MODEST_SCALE; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    return mxfp4_pair<USUAL>(words[i / 4], i % 4, scale);
  }
  static FK_FUNCTION constexpr int place(int pair, int member) {
    return pair / 4 * 8 + pair % 4 + 4 * member;
  }
};
