// Sixteen bytes of a row of 4-bit or 8-bit integers, which have a zero point. It offers what
// plain_weights.h offers.
// Constants: Format, SCALE_K (the weights of a row that share a scale), HIGH_FIRST (of a byte's
// nibbles), ZERO_POINT, HAS_ZEROS, ADDS_ZEROS (after scaling).
#pragma once

constexpr int WEIGHT_BITS = 128 / VECTOR, WORD_WEIGHTS = VECTOR / 4;
constexpr bool SIGNED_WEIGHTS = is_same<Format, i8>;
static_assert((WEIGHT_BITS == 4 || WEIGHT_BITS == 8) && SCALE_K % VECTOR == 0);

struct Weights {
  static constexpr bool HAS_FACTOR = false;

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
    const u32 block = u32(from.k + further) / SCALE_K;
    vector.scale = from.row.scales[block];
    vector.zero = HAS_ZEROS ? from.row.zeros[block] : Zero{};
    return vector;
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
    return round_pair<T>((*this)[2 * i], (*this)[2 * i + 1]);
  }
  static FK_FUNCTION constexpr int place(int pair, int member) { return 2 * pair + member; }

 private:
  // As the last bits of a float, since a conversion runs at a quarter of the rate.
  FK_FUNCTION float number(int i) const {
    const u32 word = words[i / WORD_WEIGHTS] ^ (SIGNED_WEIGHTS ? 0x80808080u : 0u);
    const u32 field = word >> (i % WORD_WEIGHTS ^ int(HIGH_FIRST)) * WEIGHT_BITS;
    constexpr float ORIGIN = 8388608.0f + ZERO_POINT + (SIGNED_WEIGHTS ? 128 : 0);
    return bits_as_float(0x4b000000u | (field & ((1u << WEIGHT_BITS) - 1))) - ORIGIN;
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
