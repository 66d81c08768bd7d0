// Sixteen bytes of a row whose nibbles name the numbers of a codebook, as in NF4 and NVFP4. Each
// lane holds one of those, so a whole warp must read together. It offers what plain_weights.h
// offers. Constants: codebook(), SCALE_K, HIGH_FIRST (of a byte's nibbles), OUTER_SCALES,
// CODED_SCALES.
#pragma once

struct Weights {
  static constexpr bool HAS_FACTOR = false, IS_ALWAYS_USUAL = true;
  static constexpr int BLOCKS = ceil_div<int>(VECTOR, SCALE_K);

  struct Source {
    WeightRow row;
    int k;
  };

  u32 words[4];
  Scale scales[BLOCKS];
  float outer, offset;
  GLOBAL const float* codes;  // Looked up late, or the loads of the weights would wait for a scale.

  static FK_FUNCTION Source source(WeightRow row, int k) { return {row, k}; }

  static FK_FUNCTION Weights at(const Source& from, int further) {
    Weights vector;
    load_streaming(vector.words, from.row.weights + u32(from.k + further) / 8);
    vector.load_scales(from, further);
    return vector;
  }

  FK_FUNCTION void load_scales(const Source& from, int further) {
    const u32 block = u32(from.k + further) / SCALE_K;
    FK_UNROLL
    for (int i = 0; i < BLOCKS; ++i) scales[i] = from.row.scales[block + i];
    const u32 outer_block = CODED_SCALES ? (u32(from.row.first_block) + block) / 256 : 0;
    outer = OUTER_SCALES ? from.row.outer.scales[outer_block] : 1.0f;
    offset = CODED_SCALES ? *from.row.outer.offset : 0.0f;
    codes = from.row.outer.codes;
  }

  FK_FUNCTION float operator[](int i) const {
    const u32 lane = words[i / 8] >> 4 * (i % 8 ^ int(HIGH_FIRST)) & 15;
    const float number = shuffle(codebook(thread_index() % 16), lane);
    return number * scale_of(scales[i * BLOCKS / VECTOR]);
  }

  FK_FUNCTION float factor() const { return 1.0f; }
  FK_FUNCTION bool is_usual() const { return true; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    return round_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
  }
  static FK_FUNCTION constexpr int place(int pair, int member) { return 2 * pair + member; }

 private:
  template <class Stored>
  FK_FUNCTION float scale_of(Stored stored) const {
    if constexpr (CODED_SCALES) {
      return (codes ? codes[u32(stored)] : 0.0f) * outer + offset;
    } else if constexpr (OUTER_SCALES) {
      return e4m3_value(u32(stored), 0) * outer;
    } else {
      return to_float(stored);
    }
  }
};
