// Adds up, in order, the float32 partials of a split-K GEMM, and applies its
// epilogue. A warp finishes 16 rows of 8 columns.
// Constants: THREADS, and those of the header.
#include "portable/gemm/epilogue.h"

static_assert(THREADS == 2 * TILE_M && OUTPUT_COLUMNS == 8);

struct Params {
  Matrices<const float> splits[WEIGHTS];  // Their rows are padded to an even length.
  Problem problem;
};

FK_KERNEL(sum_splits, THREADS, 1) {
  const Tile tile(p.problem, block_index());
  const int lane = thread_index() % 32, first_row = tile.row + thread_index() / 32 * 16;
  release_successor();
  wait_for_predecessors();

  // Spare lanes read the last row or pair again: behind a branch, each load would be waited for.
  constexpr int PAIRS = TILE_N / 4, AT_ONCE = 8;
  const int splits = p.problem.splits, columns = p.problem.parts[tile.part].columns;
  const int column = smaller(tile.column + lane % 4 * 2, (columns - 1) / 2 * 2);
  const Biases biases(p.problem, tile, lane);
  Accumulators accumulators = {};
  for (int first = 0; first < splits; first += AT_ONCE) {
    Pack<float, 2> pairs[AT_ONCE][PAIRS];
    FK_UNROLL
    for (int i = 0; i < AT_ONCE * PAIRS; ++i) {
      const int split = smaller(first + i / PAIRS, splits - 1), n = i % PAIRS;
      const int row = smaller<int>(first_row + lane / 4 + n % 2 * 8, p.problem.rows - 1);
      pairs[i / PAIRS][n] = p.splits[tile.weight(n / 2 * 8)].at(tile, split, row).load<2>(column);
    }
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      FK_UNROLL
      for (int n = 0; n < 2 * PAIRS; ++n)
        accumulators[n] += first + i < splits ? pairs[i][n / 2][n % 2] : 0.0f;
    }
  }
  store_directly(p.problem, tile, first_row, lane, accumulators, biases);
}
