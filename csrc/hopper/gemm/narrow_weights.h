// Weights of 8 or 4 bits in a SKINNY GEMM. The producers' warpgroup reads them as the GEMV does,
// and writes them to the ring as numbers of T, swizzled as TMA would have.
//
// Two lanes share a row, so that a load takes whole sectors. Each holds HELD vectors of it, and
// refills each as soon as it has been used.
// Constants: FK_WEIGHTS (the header for their format), and its own in the namespace `narrow`.
#pragma once
#include "portable/mxfp4.h"
#include "portable/narrow.h"

namespace narrow {
#include "portable/few_rows/layer.h"
#include FK_WEIGHTS
}  // namespace narrow

struct NarrowWeights {
  static constexpr bool ARE_USED = true;
  static constexpr int ROWS = TILE_N / 64, HELD = 4 / ROWS;  // Of a lane.
  static constexpr int STEP_VECTORS = TILE_K / 2 / narrow::VECTOR, BATCH = HELD / STEP_VECTORS;

  narrow::Layer layers[WEIGHTS];

  // For each step, `begin()` gives the stage's `b` once it is free, and `end(step)` follows.
  template <class Begin, class End>
  FK_FUNCTION void expand(const Problem& p, const Tile& tile, Begin begin, End end) const {
    const int thread = thread_index() % 128, own_k = thread % 2 * narrow::VECTOR;
    const int first_k = tile.first_step * TILE_K;
    const int length = smaller<int>(tile.steps * TILE_K, p.depth - first_k);
    narrow::Weights::Source sources[ROWS];
    narrow::Weights held[HELD][ROWS];
    const auto refill = [&](int i, int row, int k) {
      k += 2 * i * narrow::VECTOR;
      held[i][row] = own_k + k < length ? narrow::Weights::at(sources[row], k) : narrow::Weights{};
    };
    FK_UNROLL
    for (int row = 0; row < ROWS; ++row) {
      sources[row] =
          narrow::Weights::source(row_of(p, tile, 64 * row + thread / 2), first_k + own_k);
      FK_UNROLL
      for (int i = 0; i < HELD; ++i) refill(i, row, 0);
    }

    FK_NO_UNROLL
    for (int k = 0; k < length; k += BATCH * TILE_K) {
      FK_UNROLL
      for (int step = 0; step < BATCH; ++step) {
        if (k + step * TILE_K >= length) break;
        T* b = begin();
        FK_UNROLL
        for (int n = 0; n < STEP_VECTORS * ROWS; ++n) {
          const int i = step * STEP_VECTORS + n / ROWS, row = n % ROWS;
          write(b, 64 * row + thread / 2, own_k + n / ROWS * 2 * narrow::VECTOR, held[i][row]);
          refill(i, row, k + BATCH * TILE_K);
        }
        end(k / TILE_K + step);
      }
    }
  }

 private:
  // Past the edge it is the last row again; those results are not stored.
  FK_FUNCTION narrow::WeightRow row_of(const Problem& p, const Tile& tile, int column) const {
    return layers[tile.weight(column)].row(
        smaller(tile.weight_row(column), tile.weight_rows(p) - 1));
  }

  static FK_FUNCTION void write(T* b, int row, int k, const narrow::Weights& weights) {
    FK_UNROLL
    for (int first = 0; first < narrow::VECTOR; first += 8) {
      float numbers[8];
      FK_UNROLL
      for (int i = 0; i < 8; ++i) numbers[i] = weights[first + i];
      store(b + row * TILE_K + ((k + first) ^ row % 8 * 8), Pack<T, 8>::of(numbers));
    }
  }
};
