// y = epilogue(a b^T) for a [M, K] and b [N, K] of any dtype and strides.
// portable/gemm/ describes batches, parts and the epilogue.
//
// A block takes one tile, and each warp 16 of its rows. The next step's operands travel to
// registers while this step's are multiplied.
// Constants: those of the headers.
#include "portable/gemm/scales.h"

#include "portable/gemm/operands.h"

static_assert(THREADS == 2 * TILE_M && (SCALED ? 2 : 1) * TILE_K == STAGED_K);
constexpr int B_TILES = TILE_N / OUTPUT_COLUMNS;

struct Params {
  Matrices<const T> a;
  Matrices<const B> b[WEIGHTS];
  Mxfp4Scales scales;
  Problem problem;
};

struct Shared {
  StagedRow a[TILE_M], b[TILE_N];
  RunScales scales;
};

// An element holds `packed` numbers.
template <class Element>
FK_FUNCTION Remainder<Element> remainder(const Matrices<const Element>& x, const Tile& tile,
                                         Depth at, int row, int rows, int depth, int packed) {
  GLOBAL const Element* corner = x.at(tile, at.fold, row).data + at.k / packed * x.step;
  return {corner, x.row_stride, x.step, rows - row, depth - at.k};
}

FK_KERNEL(gemm, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  release_successor();
  wait_for_predecessors();
  if (ROW_GROUPS && block_index() >= p.problem.work_count()) return;

  const Tile tile(p.problem, block_index());
  RowLoader a;
  WeightLoader b[B_TILES];
  Depth at(p.problem, tile.first_step);
  const auto fetch = [&] {
    a.fetch(remainder(p.a, tile, at, tile.row, tile.end_row, p.problem.depth, 1), p.scales);
    FK_UNROLL
    for (int i = 0; i < B_TILES; ++i) {
      const int column = i * OUTPUT_COLUMNS;
      b[i].fetch(remainder(p.b[tile.weight(column)], tile, at, tile.weight_row(column),
                           tile.weight_rows(p.problem), p.problem.depth, WeightLoader::PER_ELEMENT),
                 p.scales);
    }
    at.advance(p.problem);
  };

  Accumulators accumulators = {};
  if (tile.steps > 0) fetch();
  for (int step = 0; step < tile.steps; ++step) {
    a.put(shared.a);
    FK_UNROLL
    for (int i = 0; i < B_TILES; ++i) b[i].put(shared.b + i * OUTPUT_COLUMNS);
    if constexpr (SCALED) {
      ScaleFetcher<THREADS>(p.problem, tile, thread_index())
          .fetch(&shared.scales, p.problem, tile, step,
                 [](SHARED float* to, GLOBAL const float* from) { *to = *from; });
    }
    barrier();
    if (step + 1 < tile.steps) fetch();
    if constexpr (SCALED) {
      Accumulators products = {};
      multiply_staged<TILE_N>(products, shared.a + 16 * warp, shared.b, lane);
      Factors<false, TILE_N>(shared.scales, 16 * warp, 0, lane).apply(accumulators, products);
      if (step + 1 == tile.steps)
        Factors<true, TILE_N>(shared.scales, 16 * warp, 0, lane).apply(accumulators, accumulators);
    } else {
      add_products<TILE_N>(accumulators, shared.a + 16 * warp, shared.b, lane);
    }
    barrier();  // Every warp has read this step's tiles.
  }
  FK_UNROLL
  for (int n = 0; !SCALED && n < TILE_N / 2; ++n) accumulators[n] = settled(accumulators[n]);
  store_directly(p.problem, tile, tile.row + 16 * warp, lane, accumulators,
                 Biases(p.problem, tile, lane));
}
