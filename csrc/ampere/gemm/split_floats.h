// A float32 product on 16-bit tensor cores. split_terms.cu has written each number as three
// bfloat16 terms, the smallest first. Six of their nine products reach float32's last bit.
//
// Tensor cores truncate as they add. So they sum only a short run of K, the small products first,
// and the runs are added by plain additions.
#pragma once
#include "ampere/gemm/terms.h"
#include "portable/gemm/epilogue.h"

constexpr int TERM_PAIRS = 6;
constexpr int term_of_a(int pair) { return pair == 0 ? 0 : pair == 2 || pair == 3 ? 1 : 2; }
constexpr int term_of_b(int pair) { return pair == 1 ? 0 : pair == 2 || pair == 4 ? 1 : 2; }

// The operands before they were split.
struct SplitFloats {
  Matrices<const float> a, b[WEIGHTS];
  Index depth;

  // Takes the gain off a warp's 16 rows. If a sum is not finite, then an operand is not, or the
  // gain has made it overflow, and the warp multiplies the floats themselves.
  FK_FUNCTION void finish(Accumulators& accumulators, const Tile& tile, const Problem& p, int row,
                          int lane) const {
    float nothing = 0.0f;
    FK_UNROLL
    for (int n = 0; n < TILE_N / 2; ++n) {
      accumulators[n] *= 1.0f / (TERM_GAIN * TERM_GAIN);
      nothing = fmaf(accumulators[n], 0.0f, nothing);
    }
    if (ballot(nothing != 0.0f)) multiply_floats(accumulators, tile, p, row, lane);
  }

 private:
  // Each lane loads a number of every 32nd column, and the lanes trade them.
  FK_FUNCTION void multiply_floats(Accumulators& accumulators, const Tile& tile, const Problem& p,
                                   int row, int lane) const {
    constexpr int RUN = 32;
    const auto place_of = [&](int step) { return smaller<int>(step * TILE_K / TERMS, depth); };
    const int end = place_of(tile.first_step + tile.steps);
    FK_UNROLL
    for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] = 0.0f;
    FK_NO_UNROLL
    for (int first = place_of(tile.first_step); first < end; first += RUN) {
      Accumulators products = {};
      FK_NO_UNROLL
      for (int k = first; k < smaller(first + RUN, end); ++k) {
        float rows[2], columns[TILE_N / 32];
        FK_UNROLL
        for (int i = 0; i < 2; ++i)
          rows[i] = a.at(tile, 0, smaller(row + lane / 4 + 8 * i, tile.end_row - 1)).load<1>(k)[0];
        FK_UNROLL
        for (int i = 0; i < TILE_N / 32; ++i) {
          const int own = smaller(tile.weight_row(32 * i + lane), tile.weight_rows(p) - 1);
          columns[i] = b[tile.weight(32 * i)].at(tile, 0, own).load<1>(k)[0];
        }
        FK_UNROLL
        for (int n = 0; n < TILE_N / 4; ++n) {
          const float column = shuffle(columns[n / 8], n / 2 % 4 * 8 + lane % 4 * 2 + n % 2);
          FK_UNROLL
          for (int i = 0; i < 2; ++i) products[n / 2 * 4 + 2 * i + n % 2] += rows[i] * column;
        }
      }
      FK_UNROLL
      for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] += products[n];
    }
  }
};
