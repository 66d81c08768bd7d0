// result = expression(A B, inputs), multiplied and added in float32: the product template.
//
// A block has one tile of the result and one split of K. Each thread owns OUTPUTS_M by
// OUTPUTS_N of the tile, and loads the next TILE_K of both factors while it multiplies the last.
// Constants: A, B, A_K_INNER, B_K_INNER, A_PACKED, B_PACKED, THREADS_M, THREADS_N, OUTPUTS_M,
// OUTPUTS_N, UNROLL_K, RESIDENT_BLOCKS, and those of the header.
#include "portable/templates/stage.h"

constexpr int THREADS = THREADS_M * THREADS_N;
using Left = Stage<A, THREADS_M, OUTPUTS_M, A_K_INNER, A_PACKED>;
using Right = Stage<B, THREADS_N, OUTPUTS_N, B_K_INNER, B_PACKED>;
static_assert(LOADERS_X * LOADERS_Y == THREADS && WIDTH % VECTOR == 0);

struct Params {
  Operands operands;
  Factor<A> a;
  Factor<B> b;
  Index m, n, k, piece_length;
};

struct alignas(16) Tiles {
  float a[TILE_K * Left::EXTENT], b[TILE_K * Right::EXTENT];
};

FK_KERNEL(staged_product, THREADS, RESIDENT_BLOCKS) {
  FK_SHARED(Tiles, tiles);
  const int m = p.m, n = p.n, tiles_across = ceil_div(n, int(Right::EXTENT));
  const int first_row = block_index() / tiles_across * Left::EXTENT;
  const int first_column = block_index() % tiles_across * Right::EXTENT;
  const int first_k = smaller<Index>(block_group() * p.piece_length, p.k);
  const int end_k = smaller<Index>(first_k + p.piece_length, p.k);
  // A warp of 4 by 8 threads reads the least from shared memory.
  constexpr int LANES_N = THREADS_M % 4 == 0 && THREADS_N % 8 == 0 ? 8 : THREADS_N;
  const u32 own = thread_index();
  const int own_m = own / LANES_N % THREADS_M;
  const int own_n = own / (LANES_N * THREADS_M) * LANES_N + own % LANES_N;
  release_successor();
  wait_for_predecessors();

  Left left(p.a, first_row, m, first_k, end_k);
  Right right(p.b, first_column, n, first_k, end_k);
  left.fetch(p.a), right.fetch(p.b);
  float accumulators[OUTPUTS_M][OUTPUTS_N] = {};
  FK_NO_UNROLL
  for (int k = first_k; k < end_k; k += TILE_K) {
    barrier();  // The last tiles have been read.
    left.put(tiles.a), right.put(tiles.b);
    barrier();
    left.fetch(p.a), right.fetch(p.b);
    FK_NO_UNROLL
    for (int part = 0; part < TILE_K; part += UNROLL_K) {
      FK_UNROLL
      for (int step = 0; step < UNROLL_K; ++step) {
        if (TILE_K % UNROLL_K && part + step >= TILE_K) break;
        float a[OUTPUTS_M], b[OUTPUTS_N];
        Left::take(a, tiles.a, part, step, own_m), Right::take(b, tiles.b, part, step, own_n);
        FK_UNROLL
        for (int i = 0; i < OUTPUTS_M; ++i) {
          FK_UNROLL
          for (int j = 0; j < OUTPUTS_N; ++j)
            accumulators[i][j] = fmaf(a[i], b[j], accumulators[i][j]);
        }
      }
    }
  }

  FK_UNROLL
  for (int i = 0; i < OUTPUTS_M; ++i) {
    const int row = first_row + Left::place(own_m, i);
    FK_UNROLL
    for (int j = 0; j < OUTPUTS_N; j += VECTOR) {
      const int column = first_column + Right::place(own_n, j);
      if (row < m && column < n)
        p.operands.finish(accumulators[i] + j, u32(column) / VECTOR, row, block_group());
    }
  }
}
