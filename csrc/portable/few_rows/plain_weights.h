// VECTOR consecutive weights of a row, which are stored as numbers of the type W.
// Narrow formats also have `words`, and load_scales() for all else, which a GEMM loads apart.
#pragma once

struct Weights {
  // Whether the products of a stage are to be multiplied by factor().
  static constexpr bool HAS_FACTOR = false, IS_ALWAYS_USUAL = true;
  using Source = WeightRow;

  Pack<W, VECTOR> values;

  // A row from its number `k` on, and the weights that lie `further` along.
  static FK_FUNCTION Source source(WeightRow row, int k) { return {row.weights + k, row.scales}; }
  static FK_FUNCTION Weights at(const Source& from, int further) {
    return {loaded(from.weights + further)};
  }

  FK_FUNCTION float operator[](int i) const { return values[i]; }

  // For tensor cores: two of the weights as one word, and which those are. A format may have a
  // quicker way for its usual values.
  FK_FUNCTION float factor() const { return 1.0f; }
  FK_FUNCTION bool is_usual() const { return true; }
  template <bool USUAL>
  FK_FUNCTION u32 pair(int i) const {
    return values.words[i];
  }
  static FK_FUNCTION constexpr int place(int pair, int member) { return 2 * pair + member; }

 private:
  template <class Element>
  static FK_FUNCTION Pack<Element, VECTOR> loaded(GLOBAL const Element* address) {
    Pack<Element, VECTOR> pack;
    if constexpr (sizeof(pack) == 16) {
      load_streaming(pack.words, address);
      return pack;
    }
    return load<VECTOR>(address);
  }
};
