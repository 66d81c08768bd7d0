// For a GEMM, which needs narrow weights whole and in order: numbers 2i and 2i + 1 as a pair of T.
#pragma once

FK_FUNCTION u32 unscaled_pair(const Weights& weights, int i) {
  constexpr int APART = Weights::place(0, 1) - Weights::place(0, 0);
  if constexpr (APART == 1) {
    return weights.pair<false>(i);
  } else {  // Each of a word's pairs has two numbers that lie half a word apart.
    const int first = i / APART * APART + i % (APART / 2) * 2 + Weights::place(0, 0);
    return zip_halves(weights.pair<false>(first), weights.pair<false>(first ^ 1),
                      i % APART >= APART / 2);
  }
}

FK_FUNCTION u32 ordered_pair(const Weights& weights, int i) {
  if constexpr (!Weights::HAS_FACTOR) {
    return unscaled_pair(weights, i);
  } else if constexpr (is_same<Scale, T>) {
    return fma_pairs<T>(unscaled_pair(weights, i),
                        round_pair<T>(weights.factor(), weights.factor()));
  } else {
    return round_pair<T>(weights[2 * i], weights[2 * i + 1]);
  }
}
