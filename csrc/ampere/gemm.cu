// y = epilogue(a b^T) on mma.sync, for 16-bit a [M, K] and b [N, K], either of them stored
// transposed; or if SCALED for e4m3 ones, or for FLOATS in either of their forms. portable/gemm/
// describes batches, parts and the epilogue.
//
// A block takes ABREAST tiles, and a warp STRIPS times 16 rows of one of them. All threads keep
// cp.async filling a ring of stages.
// Constants: A_TRANSPOSED, B_TRANSPOSED, STRIPS, STAGES, RESIDENT (blocks), SHARED_BYTES,
// STAGED_OUTPUT, the header of NARROW_WEIGHTS, and the headers'.
#include "ampere/gemm/rotation.h"
#include "ampere/gemm/split_floats.h"
#include "portable/gemm/scales.h"

constexpr int TILE_WARPS = TILE_M / (16 * STRIPS), THREADS = 32 * TILE_WARPS * ABREAST;
constexpr int B_PANELS = GATED && !INTERLEAVED ? 2 : 1;
constexpr int PANEL_COLUMNS = TILE_N / B_PANELS, B_ROWS = ABREAST * PANEL_COLUMNS;

#include "ampere/gemm/panels.h"
#include NARROW_WEIGHTS

struct Params {
  Matrices<const T> a, b[WEIGHTS];
  Problem problem;
  RopeEpilogue rotation;
  NarrowWeights narrow;
  SplitFloats floats;
};

struct Stage {
  Panel<TILE_M, A_TRANSPOSED> a;
  Panel<B_ROWS, B_TRANSPOSED> b[B_PANELS];
};

// A warp's 16 rows of results. The spare vector keeps them free of bank conflicts.
using StagedRows = Pack<T, 8>[16][OUTPUT_COLUMNS / 8 + 1];

struct Shared {
  union {
    Stage stages[STAGES];
    StagedRows results[THREADS / 32];
  };
  RunScales scales[SCALED ? STAGES : 1][ABREAST][RUNS];
};

#include "ampere/gemm/main_loops.h"

// 16-bit results pass through shared memory, so that they leave as whole lines.
FK_FUNCTION void store_staged(const Problem& p, StagedRows& staged, const Tile& tile, int first_row,
                              int lane, const Accumulators& accumulators, const Biases& biases) {
  constexpr int VECTORS = OUTPUT_COLUMNS / 8;
  finish_rows(p, tile, first_row, lane, accumulators, biases, [&](int row, int column, Pair pair) {
    const u32 vector = u32(column - tile.column) / 8;
    staged[row - first_row][vector].words[lane % 4] = round_pair<Out>(pair.at[0], pair.at[1]);
  });
  warp_barrier();
  FK_UNROLL
  for (int first = 0; first < 16; first += 32 / VECTORS) {
    const int row = first + lane / VECTORS, column = tile.column + lane % VECTORS * 8;
    if (first_row + row < tile.end_row && column < p.parts[tile.part].columns)
      store_whole(
          reinterpret_cast<T*>(p.parts[tile.part].y.at(tile, 0, first_row + row).data + column),
          staged[row][lane % VECTORS]);
  }
  warp_barrier();
}

FK_KERNEL(gemm, THREADS, RESIDENT) {
  FK_LARGE_SHARED(Shared, shared);
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  release_successor();
  wait_for_predecessors();
  if (ROW_GROUPS && block_index() >= p.problem.work_count()) return;

  const Warp warp;
  const Tile first(p.problem, block_index()), tile = first.beside(warp.place);
  Feeder feeder(p, shared, first, tile);
  Accumulators accumulators[STRIPS] = {};
  if constexpr (SCALED || FLOATS == FloatForm::split || NarrowWeights::ARE_USED) {
    sum_by_steps(accumulators, feeder, shared, warp, tile.steps);
  } else {
    sum_overlapping(accumulators, feeder, shared, warp, tile.steps);
  }
  const Biases biases(p.problem, tile, warp.lane);
  await_copies<0>();
  if (STAGED_OUTPUT) barrier();  // The stages are free.

  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) {
    const int row = tile.row + warp.row + 16 * strip;
    if constexpr (FLOATS == FloatForm::split)
      p.floats.finish(accumulators[strip], tile, p.problem, row, warp.lane);
    if constexpr (HEAD_WIDTH > 0)
      p.rotation.apply(p.problem, tile, row, warp.lane, accumulators[strip], biases);
    if constexpr (STAGED_OUTPUT) {
      store_staged(p.problem, shared.results[thread_index() / 32], tile, row, warp.lane,
                   accumulators[strip], biases);
    } else {
      store_directly(p.problem, tile, row, warp.lane, accumulators[strip], biases);
    }
  }
}
