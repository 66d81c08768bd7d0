// For a GEMM, which needs narrow weights whole and in order: numbers 2i and 2i + 1 as a pair of T.
#pragma once

FK_FUNCTION u32 ordered_pair(const Weights& weights, int i) {
  if constexpr (Weights::HAS_FACTOR && is_same<Scale, T>) {
    return fma_pairs<T>(weights.pair<false>(i), round_pair<T>(weights.factor(), weights.factor()));
  } else if constexpr (Weights::HAS_FACTOR) {
    return round_pair<T>(weights[2 * i], weights[2 * i + 1]);
  } else if constexpr (Weights::place(0, 1) == 1) {
    return weights.pair<false>(i);
  } else {  // Each of a word's four pairs has two numbers that lie four apart.
    const int first = i / 4 * 4 + i % 2 * 2 + Weights::place(0, 0);
    return zip_halves(weights.pair<false>(first), weights.pair<false>(first ^ 1), i % 4 >= 2);
  }
}
