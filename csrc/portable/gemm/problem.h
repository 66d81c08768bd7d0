// A GEMM as its kernels see it, and how it is tiled. Rows, columns and depth are M, N and K.
//
// There are two batch axes, and K also runs over an outer axis of "folds". PARTS GEMMs
// with the same `a` may share a launch. If SPLIT (split-K), K is cut into runs whose partials are
// stored apart, along the fold axis of y.
//
// With ROW_GROUPS or K_GROUPS the outer batch axis counts groups, each of which has only those
// rows, or that part of the sum, that a schedule on the device gives it.
//
// With BOUNDS_ROWS or BOUNDS_DEPTH, a count on the device says how much of that axis matters. Tiles
// past it are left as they are, and steps past it are not taken, but for the first.
//
// A block may take tiles that lie ABREAST. They then count as one work.
//
// Constants: T, SCALED (see scales.h), FLOATS, ABREAST, Out, Bias, GATED, INTERLEAVED (one `b` has
// the gate's rows at its even places), PARTS, BATCHED, SPLIT, ROW_GROUPS, K_GROUPS, TILE_M,
// TILE_N, TILE_K, CLUSTER, and the COMPILED_ sizes.
#pragma once
#include "portable/expression/epilogue.h"
#include "portable/gemm/block_scales.h"
#include "portable/gemm/schedule.h"

constexpr int WEIGHTS = GATED && !INTERLEAVED ? 2 : PARTS;
constexpr int OUTPUT_COLUMNS = GATED ? TILE_N / 2 : TILE_N;

// [outer batch, inner batch, fold, row, column]
template <class Element>
struct Matrices {
  GLOBAL Element* data;
  Index outer_stride, inner_stride, fold_stride, row_stride, step;

  template <class Batch>
  FK_FUNCTION Row<Element> at(const Batch& batch, int fold, int row) const {
    const Index matrix =
        batch.outer * outer_stride + batch.inner * inner_stride + fold * fold_stride;
    return {data + matrix + row * row_stride, step};
  }
};

// A size that is compiled in, or with 0 one that is read at run time.
template <Index COMPILED>
struct Size {
  Index given;

  FK_FUNCTION void operator=(Index size) { given = size; }  // Metal puts `Params` together.
  FK_FUNCTION operator Index() const { return COMPILED ? COMPILED : given; }
};

struct Problem {
  Index works, inner_batches;
  Size<COMPILED_ROWS> rows;
  Size<COMPILED_DEPTH> depth;
  Size<COMPILED_ROW_TILES> row_tiles;  // The tiles of a cluster count as one.
  Size<COMPILED_COLUMN_TILES> column_tiles;
  Index band;  // The height of a rasterisation group, whose tiles share `a` in L2.
  Size<COMPILED_STEPS> steps;
  Index splits, steps_per_split;
  struct {
    Matrices<Out> y;
    Size<COMPILED_COLUMNS> columns;
    Index first_tile;
  } parts[PARTS];
  GLOBAL const Scheduled* schedule;
  GLOBAL const int* bound;
  BlockScales<const float> a_scales, b_scales[WEIGHTS];
  Matrices<const Bias> biases[WEIGHTS];  // Of one row.
  EpilogueTensors epilogue;

  // With groups or a bound, these and a Tile are known only once earlier kernels have ended.
  FK_FUNCTION u32 row_tile_count() const {
    return BOUNDS_ROWS ? ceil_div(*bound, CLUSTER * TILE_M) : Index(row_tiles);
  }
  FK_FUNCTION u32 work_count() const {
    if (BOUNDS_ROWS) return row_tile_count() * column_tiles * splits;
    return ROW_GROUPS ? schedule[0].end * column_tiles : works;
  }
};

struct Tile {
  int outer = 0, inner = 0;  // Its batch.
  int number = 0;            // Among all tiles, whatever their splits. Only if SPLIT.
  int split = 0, part = 0, row, column, first_step = 0, steps, end_row;

  FK_FUNCTION Tile(const Problem& p, u32 work, int rank = 0) : steps(p.steps), end_row(p.rows) {
    if constexpr (BATCHED || SPLIT) {
      const u32 tiles = p.row_tile_count() * p.column_tiles, matrix = work / tiles;
      const u32 batch = SPLIT ? matrix / u32(p.splits) : matrix;
      work %= tiles;
      if (SPLIT) number = (batch * tiles + work) * CLUSTER + rank;
      if (BATCHED) outer = batch / u32(p.inner_batches), inner = batch % u32(p.inner_batches);
      if (SPLIT) split = matrix % u32(p.splits), first_step = split * p.steps_per_split;
      if (SPLIT) steps = smaller<int>(p.steps_per_split, steps - first_step);
    }
    if constexpr (BOUNDS_DEPTH) steps = *p.bound ? ceil_div(*p.bound, TILE_K) : 1;
    if constexpr (K_GROUPS) {
      // An empty group takes one step past the end, where the operands are zeros.
      const int start = p.schedule[1 + outer].start, length = p.schedule[1 + outer].end - start;
      constexpr int NUMBERS = SCALED ? 2 * TILE_K : TILE_K;
      first_step = length ? start / NUMBERS : steps, steps = length ? length / NUMBERS : 1;
    }
    u32 top = work / u32(p.band * p.column_tiles) * u32(p.band);
    u32 height = smaller<u32>(p.band, p.row_tile_count() - top), first_row = top * CLUSTER * TILE_M;
    if constexpr (ROW_GROUPS) {
      GLOBAL const Scheduled& band = p.schedule[1 + work / u32(p.column_tiles)];
      outer = band.group, top = band.top, height = band.height;
      first_row = band.start, end_row = band.end;
    }
    const u32 within = work - top * p.column_tiles;
    const int column_tile = within / height;
    FK_UNROLL
    for (int later = 1; later < PARTS; ++later) part += column_tile >= p.parts[later].first_tile;
    row = first_row + (within % height * CLUSTER + rank) * TILE_M;
    column = (column_tile - int(p.parts[part].first_tile)) * ABREAST * OUTPUT_COLUMNS;
  }

  FK_FUNCTION Tile beside(int place) const {
    Tile other = *this;
    other.column += place * OUTPUT_COLUMNS;
    return other;
  }

  // Which `b` this column of the accumulators comes from, and which of its rows.
  FK_FUNCTION int weight(int of_column) const {
    return GATED && !INTERLEAVED ? of_column / OUTPUT_COLUMNS : part;
  }
  FK_FUNCTION int weight_row(int of_column) const {
    return INTERLEAVED ? 2 * column + of_column : column + of_column % OUTPUT_COLUMNS;
  }
  FK_FUNCTION int weight_rows(const Problem& p) const {
    return p.parts[part].columns * (INTERLEAVED ? 2 : 1);
  }
};

// Where a step of the sum starts.
struct Depth {
  int fold = 0, k = 0;

  FK_FUNCTION Depth(const Problem& p, int step) {
    const int steps_per_fold = ceil_div<int>(p.depth, TILE_K);
    if (SPLIT) fold = step / steps_per_fold, k = step % steps_per_fold * TILE_K;
    if (K_GROUPS) k = step * TILE_K;
  }

  FK_FUNCTION void advance(const Problem& p) {
    if ((k += TILE_K) >= int(p.depth)) k = 0, ++fold;
  }
};
