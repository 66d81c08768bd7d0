// Ranking the scores that a block's threads hold. A score's rank is the number of scores that beat
// it, so ranks are distinct whatever the scores are.
#pragma once

// Orders floats as whole numbers, with NaN highest, and -0 equal to 0. No key is 0.
FK_FUNCTION u32 key_of(float score) {
  const u32 bits = float_as_bits(score), size = bits & 0x7fffffffu;
  return size > 0x7f800000u ? 0xffffffffu : 0x80000000u + (bits == size ? size : 0u - size);
}

// Whether `other` comes before `key`. The earlier of two equal scores wins.
FK_FUNCTION bool beats(u32 other, u32 key, bool is_earlier) { return other > key - is_earlier; }

// The rank of `key`, which is `keys[place]`. The keys are aligned, and 0 after the last score.
template <int COUNT>
FK_FUNCTION int rank_among(SHARED const u32* keys, u32 key, int place) {
  static_assert(COUNT % 32 == 0);
  int rank = 0;
  for (int first = 0; first < COUNT; first += 32) {
    FK_UNROLL
    for (int i = 0; i < 32; i += 4) {
      const auto others = load<4>(keys + first + i);
      FK_UNROLL
      for (int j = 0; j < 4; ++j) rank += beats(others.words[j], key, first + i + j < place);
    }
  }
  return rank;
}
