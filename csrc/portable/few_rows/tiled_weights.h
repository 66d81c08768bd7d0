// 4-bit integers in the tiles of torch's _weight_int4pack_mm. It offers what plain_weights.h
// offers.
//
// A tile has 8 rows of 128 weights, and four vectors for each. Those take the row's pairs in turn,
// and pair i of a vector is nibbles i % 4 and i % 4 + 4 of its word i / 4. For TENSOR_CORES a lane
// holds a vector as it is, and the inputs are dealt to match. Otherwise it holds the same word of
// all four, which are 32 weights in a row.
// Constants: SCALE_K, ZERO_POINT, HAS_ZEROS, ADDS_ZEROS, ZIPPED (each zero follows its scale).
#pragma once

struct Weights {
  static constexpr bool HAS_FACTOR = false, IS_ALWAYS_USUAL = true;
  static constexpr int TILE_DEPTH = 128, TILE_WORDS = 128;
  static constexpr int BLOCKS = TENSOR_CORES ? ceil_div<int>(TILE_DEPTH, SCALE_K) : 1;
  static constexpr bool IN_PAIRS = is_same<T, bf16> && is_same<Scale, bf16> &&
                                   is_same<Zero, bf16> && ADDS_ZEROS && ZERO_POINT == 8;

  struct Source {
    WeightRow row;
    int k;
  };

  u32 words[4];
  Scale scales[BLOCKS];
  Zero zeros[BLOCKS];
  u32 zipped[BLOCKS];  // In place of those two.

  static FK_FUNCTION Source source(WeightRow row, int k) { return {row, k}; }

  static FK_FUNCTION Weights at(const Source& from, int further) {
    const u32 k = from.k + further, part = k % TILE_DEPTH / VECTOR;
    GLOBAL const W* row = from.row.weights + k / TILE_DEPTH * TILE_WORDS;
    Weights vector;
    if (TENSOR_CORES) load_streaming(vector.words, row + 4 * part);
    FK_UNROLL
    for (int i = 0; !TENSOR_CORES && i < 4; ++i) vector.words[i] = row[4 * i + part];
    vector.load_scales(from, further);
    return vector;
  }

  FK_FUNCTION void load_scales(const Source& from, int further) {
    const u32 k = from.k + further, first = (TENSOR_CORES ? k - k % TILE_DEPTH : k) / SCALE_K;
    FK_UNROLL
    for (int i = 0; i < BLOCKS; ++i) {
      const Index at = (first + i) * u32(from.row.scale_step);
      if constexpr (ZIPPED) {
        zipped[i] = load<2>(from.row.scales + at).words[0];
      } else {
        scales[i] = from.row.scales[at];
        zeros[i] = HAS_ZEROS ? from.row.zeros[at] : Zero{};
      }
    }
  }

  FK_FUNCTION float operator[](int i) const {
    const int block = i * BLOCKS / VECTOR;
    const float number = float(int(shifted(i / 2) >> i % 2 * 16 & 15) - ZERO_POINT);
    const Pack<bf16, 2> both = {{zipped[block]}};
    const float scale = ZIPPED ? both[0] : to_float(scales[block]);
    const float zero = ZIPPED ? both[1] : HAS_ZEROS ? to_float(zeros[block]) : 0.0f;
    return ADDS_ZEROS ? number * scale + zero : (number - zero) * scale;
  }

  FK_FUNCTION float factor() const { return 1.0f; }
  FK_FUNCTION bool is_usual() const { return true; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    if constexpr (!IN_PAIRS) return round_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
    // A nibble in the last bits of 128 is added to it.
    constexpr u32 ORIGIN = 0x43004300u, ONES = 0x3f803f80u, MINUS_136 = 0xc308c308u;
    const u32 numbers =
        fma_pairs<T>(mask_and_set(shifted(i), 0x000f000fu, ORIGIN), ONES, MINUS_136);
    const int block = 2 * i * BLOCKS / VECTOR;
    const u32 scale = ZIPPED ? zipped[block] : u32(scales[block]);
    const u32 zero = ZIPPED ? zipped[block] : u32(zeros[block]);
    return fma_pairs<T>(numbers, zip_halves(scale, scale, false), zip_halves(zero, zero, ZIPPED));
  }
  static FK_FUNCTION constexpr int place(int pair, int member) { return 2 * pair + member; }

 private:
  FK_FUNCTION u32 shifted(int pair) const {
    return TENSOR_CORES ? words[pair / 4] >> pair % 4 * 4 : words[pair % 4] >> pair / 4 * 4;
  }
};
