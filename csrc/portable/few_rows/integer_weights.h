// Sixteen bytes of a row of 4-bit or 8-bit integers, which have a zero point. It offers what
// plain_weights.h offers.
// Constants: Format, SCALE_K (the weights of a row that share a scale), HIGH_FIRST (of a byte's
// nibbles), ZERO_POINT, HAS_ZEROS, ADDS_ZEROS (after scaling).
#pragma once

constexpr int WEIGHT_BITS = 128 / VECTOR, WORD_WEIGHTS = VECTOR / 4;
constexpr bool SIGNED_WEIGHTS = is_same<Format, i8>;
static_assert((WEIGHT_BITS == 4 || WEIGHT_BITS == 8) && SCALE_K % VECTOR == 0);

// Whether two nibbles at a time can be worked on in T, and lose nothing by that.
constexpr bool IN_PAIRS = WEIGHT_BITS == 4 && sizeof(T) == 2 && is_same<Scale, T> &&
                          (!HAS_ZEROS || sizeof(Zero) == 1 || is_same<Zero, T>) &&
                          ZERO_POINT >= 0 && ZERO_POINT <= 16;

struct Weights {
  static constexpr bool HAS_FACTOR = false, IS_ALWAYS_USUAL = true;

  struct Source {
    WeightRow row;
    int k;
  };

  u32 words[4];
  Scale scale;
  Zero zero;

  static FK_FUNCTION Source source(WeightRow row, int k) {
    return {{row.weights + k / WORD_WEIGHTS, row.scales, row.zeros}, k};
  }

  static FK_FUNCTION Weights at(const Source& from, int further) {
    Weights vector;
    load_streaming(vector.words, from.row.weights + u32(further) / WORD_WEIGHTS);
    vector.load_scales(from, further);
    return vector;
  }

  FK_FUNCTION void load_scales(const Source& from, int further) {
    const u32 block = u32(from.k + further) / SCALE_K;
    scale = from.row.scales[block];
    zero = HAS_ZEROS ? from.row.zeros[block] : Zero{};
  }

  FK_FUNCTION float operator[](int i) const {
    const float factor = to_float(scale);
    if (!HAS_ZEROS) return number(i) * factor;
    return number(i) * factor + (ADDS_ZEROS ? widened(zero) : -widened(zero) * factor);
  }

  FK_FUNCTION float factor() const { return 1.0f; }
  FK_FUNCTION bool is_usual() const { return true; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    if constexpr (!IN_PAIRS) return round_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
    // A nibble in the last bits of ORIGIN is added to it.
    constexpr u32 ORIGIN = is_same<T, f16> ? 0x64006400u : 0x43004300u;
    constexpr u32 ONES = is_same<T, f16> ? 0x3c003c00u : 0x3f803f80u;
    const u32 raised = mask_and_set(words[i / 4] >> i % 4 * 4, 0x000f000fu, ORIGIN);
    const u32 numbers = fma_pairs<T>(raised, ONES, ORIGIN + 0x10001u * ZERO_POINT + NEGATIVE_ZEROS);
    const u32 scales = twice(to_float(scale)), zeros = twice(widened(zero));
    if (!HAS_ZEROS) return fma_pairs<T>(numbers, scales);
    if (ADDS_ZEROS) return fma_pairs<T>(numbers, scales, zeros);
    return fma_pairs<T>(fma_pairs<T>(zeros, ONES | NEGATIVE_ZEROS, numbers), scales);
  }
  static FK_FUNCTION constexpr int place(int pair, int member) {
    return IN_PAIRS ? pair / 4 * 8 + (pair % 4 ^ int(HIGH_FIRST)) + 4 * member : 2 * pair + member;
  }

 private:
  static FK_FUNCTION u32 twice(float x) { return round_pair<T>(x, x); }

  // As the last bits of a float, since a conversion runs at a quarter of the rate.
  FK_FUNCTION float number(int i) const {
    const u32 word = words[i / WORD_WEIGHTS] ^ (SIGNED_WEIGHTS ? 0x80808080u : 0u);
    const u32 field = word >> (i % WORD_WEIGHTS ^ int(HIGH_FIRST)) * WEIGHT_BITS;
    constexpr float ORIGIN = 8388608.0f + ZERO_POINT + (SIGNED_WEIGHTS ? 128 : 0);
    return bits_as_float(mask_and_set(field, (1u << WEIGHT_BITS) - 1, 0x4b000000u)) - ORIGIN;
  }

  template <class Number>
  static FK_FUNCTION float widened(Number x) {
    if constexpr (sizeof(Number) == 1) {
      return float(x);
    } else {
      return to_float(x);
    }
  }
};
