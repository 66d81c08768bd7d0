// A matrix product as its kernels see it: how it is cut into tiles, and its epilogue
//   y = activation(a b^T + bias) + addend, or if GATED  activation(a b0^T + bias0) * (a b1^T +
//   bias1).
//
// There are two batch axes, and the sum also runs over an outer axis of "folds". PARTS products
// with the same `a` may share a launch. If SPLIT, the sum is cut into runs whose results are stored
// apart, along the fold axis of y.
//
// Constants: T, Out, Addend, ACTIVATION, GATED, BIASED, ADDS, PARTS, BATCHED, SPLIT, PAIRED (y,
// biases and addend move two columns at a time), TILE_ROWS, TILE_COLUMNS, TILE_DEPTH, CLUSTER.
#pragma once
#include "portable/activation.h"

constexpr int WEIGHTS = GATED ? 2 : PARTS;
constexpr int OUTPUT_COLUMNS = GATED ? TILE_COLUMNS / 2 : TILE_COLUMNS;

struct Batch {
  int outer = 0, inner = 0;
};

// [outer batch, inner batch, fold, row, column]
template <class Element>
struct Matrices {
  Element* data;
  Index outer_stride, inner_stride, fold_stride, row_stride, step;

  FK_FUNCTION Row<Element> at(const Batch& batch, int fold, int row) const {
    const Index matrix =
        batch.outer * outer_stride + batch.inner * inner_stride + fold * fold_stride;
    return {data + matrix + row * row_stride, step};
  }
};

struct Problem {
  Index works, inner_batches, rows, depth;
  Index row_tiles, column_tiles;  // The tiles of a cluster count as one.
  Index band;                     // Tiles are visited in bands this high, which share `a` in L2.
  Index steps, splits, steps_per_split;
  struct {
    Matrices<Out> y;
    Index columns, first_tile;
  } parts[PARTS];
  Row<const T> biases[WEIGHTS];
  Matrices<const Addend> addend;
};

struct Tile : Batch {
  int split = 0, part = 0, row, column, first_step = 0, steps;

  FK_FUNCTION Tile(const Problem& p, u32 work, int rank = 0) : steps(p.steps) {
    if constexpr (BATCHED || SPLIT) {
      const u32 tiles = p.row_tiles * p.column_tiles, matrix = work / tiles;
      const u32 batch = SPLIT ? matrix / u32(p.splits) : matrix;
      work %= tiles;
      if (BATCHED) outer = batch / u32(p.inner_batches), inner = batch % u32(p.inner_batches);
      if (SPLIT) split = matrix % u32(p.splits), first_step = split * p.steps_per_split;
      if (SPLIT) steps = smaller<int>(p.steps_per_split, steps - first_step);
    }
    const u32 top = work / u32(p.band * p.column_tiles) * u32(p.band);
    const u32 height = smaller<u32>(p.band, p.row_tiles - top),
              within = work - top * p.column_tiles;
    const int column_tile = within / height;
    FK_UNROLL
    for (int later = 1; later < PARTS; ++later) part += column_tile >= p.parts[later].first_tile;
    row = ((top + within % height) * CLUSTER + rank) * TILE_ROWS;
    column = (column_tile - int(p.parts[part].first_tile)) * OUTPUT_COLUMNS;
  }

  // Which `b` this column of the tile's sums comes from.
  FK_FUNCTION int weight(int of_column) const { return GATED ? of_column / OUTPUT_COLUMNS : part; }
};

// Where a step of the sum starts.
struct Depth {
  int fold = 0, k = 0;

  FK_FUNCTION Depth(const Problem& p, int step) {
    const int steps_per_fold = ceil_div<int>(p.depth, TILE_DEPTH);
    if (SPLIT) fold = step / steps_per_fold, k = step % steps_per_fold * TILE_DEPTH;
  }

  FK_FUNCTION void advance(const Problem& p) {
    if ((k += TILE_DEPTH) >= int(p.depth)) k = 0, ++fold;
  }
};

// A lane's share of 16 rows of a tile: a fragment of mma() for each 8 columns.
using Sums = float[TILE_COLUMNS / 2];

struct Fragment {
  float at[4];
};

struct Pair {
  float at[2];
};

template <class Element>
FK_FUNCTION Pair load_pair(const Row<const Element>& row, int column, int columns) {
  if constexpr (PAIRED) {
    const auto pack = row.template load<2>(smaller(column, columns - 2));
    return {pack[0], pack[1]};
  } else {
    const auto one = [&](int i) {
      return row.template load<1>(smaller(column + i, columns - 1))[0];
    };
    return {one(0), one(1)};
  }
}

// The biases of a tile's sums, spread over the lanes of a warp so that they can be loaded early.
struct Biases {
  static constexpr int PAIRS = (TILE_COLUMNS + 63) / 64;
  Pair pairs[PAIRS] = {};

  FK_FUNCTION Biases(const Problem& p, const Tile& tile, int lane) {
    FK_UNROLL
    for (int i = 0; BIASED && i < PAIRS; ++i) {
      const int column = (64 * i + 2 * lane) % TILE_COLUMNS;
      const Row<const T>& row = p.biases[tile.weight(column)];
      if (WEIGHTS > 1 && !row.data) continue;
      pairs[i] = load_pair(row, tile.column + column % OUTPUT_COLUMNS, p.parts[tile.part].columns);
    }
  }

  // For this lane's two columns of a fragment.
  FK_FUNCTION Pair of(int fragment, int lane) const {
    const Pair& held = pairs[fragment / 8];
    const int holder = fragment % 8 * 4 + lane % 4;
    return {shuffle(held.at[0], holder), shuffle(held.at[1], holder)};
  }
};

// The epilogue, up to the addend, of one fragment of the output.
FK_FUNCTION Fragment activated(const Sums& sums, const Biases& biases, int index, int lane) {
  Fragment y;
  FK_UNROLL
  for (int fragment = index; fragment < TILE_COLUMNS / 8; fragment += OUTPUT_COLUMNS / 8) {
    const Pair bias = BIASED ? biases.of(fragment, lane) : Pair{};
    FK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = sums[4 * fragment + i], x = BIASED ? sum + bias.at[i % 2] : sum;
      y.at[i] = fragment == index ? activate<ACTIVATION>(x) : y.at[i] * x;
    }
  }
  return y;
}

// The whole epilogue of a warp's 16 rows, stored from registers.
FK_FUNCTION void store_directly(const Problem& p, const Tile& tile, int first_row, int lane,
                                const Sums& sums, const Biases& biases) {
  const int columns = p.parts[tile.part].columns;
  FK_UNROLL
  for (int index = 0; index < OUTPUT_COLUMNS / 8; ++index) {
    Fragment values = activated(sums, biases, index, lane);
    FK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane / 4 + 8 * half,
                column = tile.column + 8 * index + lane % 4 * 2;
      if (row >= p.rows || column >= columns) continue;
      float* pair = values.at + 2 * half;
      if constexpr (ADDS) {
        const Pair addend = load_pair(p.addend.at(tile, 0, row), column, columns);
        pair[0] += addend.at[0], pair[1] += addend.at[1];
      }
      const Row<Out> y = p.parts[tile.part].y.at(tile, tile.split, row);
      y.store(column, Pack < Out, PAIRED ? 2 : 1 > ::of(pair));
      if (!PAIRED && column + 1 < columns) y.store(column + 1, Pack<Out, 1>::of(pair + 1));
    }
  }
}
