// Adds up, in order, the float32 results of a product whose sum was split, and applies its
// epilogue. A warp finishes 16 rows of 8 columns.
// Constants: THREADS, and those of the header.
#include "portable/product/problem.h"

static_assert(THREADS == 2 * TILE_ROWS && OUTPUT_COLUMNS == 8);

struct Params {
  Matrices<const float> splits[WEIGHTS];  // Their rows are padded to an even length.
  Problem problem;
};

FK_KERNEL(sum_splits, THREADS, 1) {
  const Tile tile(p.problem, block_index());
  const int lane = thread_index() % 32, first_row = tile.row + thread_index() / 32 * 16;
  release_successor();
  wait_for_predecessors();

  constexpr int AT_ONCE = 8;  // Loads in flight.
  const Biases biases(p.problem, tile, lane);
  Sums sums = {};
  for (int first = 0; first < p.problem.splits; first += AT_ONCE) {
    Pack<float, 2> pairs[AT_ONCE][TILE_COLUMNS / 4] = {};
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      FK_UNROLL
      for (int n = 0; n < TILE_COLUMNS / 4; ++n) {
        const int row = first_row + lane / 4 + n % 2 * 8, column = tile.column + lane % 4 * 2;
        if (first + i >= p.problem.splits || row >= p.problem.rows || column >= p.problem.parts[tile.part].columns) continue;
        pairs[i][n] = p.splits[tile.weight(n / 2 * 8)].at(tile, first + i, row).load<2>(column);
      }
    }
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      FK_UNROLL
      for (int n = 0; n < TILE_COLUMNS / 2; ++n) sums[n] += pairs[i][n / 2][n % 2];
    }
  }
  store_directly(p.problem, tile, first_row, lane, sums, biases);
}
