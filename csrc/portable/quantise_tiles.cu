// Quantises matrices in blocks of 128 by 128, or with BY_COLUMN of 128 by 1.
//
// A block of threads holds such a tile in registers, 8 by 8 numbers each. So a thread can read
// vectors along either axis: down the columns if x is TRANSPOSED.
// Constants: In, FP4, POWER_OF_TWO, BY_COLUMN, TRANSPOSED, ALIGNED, RANK.
#include "portable/quantised.h"
#include "portable/rows.h"

constexpr int TILE = 128, ACROSS = TILE / 8, THREADS = ACROSS * ACROSS;

struct Params {
  Shape shape;  // Of the batch. These three are the first rows of its matrices.
  Rows<const In> x;
  Rows<u8> values;
  Rows<float> scales;
  Index x_stride, values_stride, scales_stride;
  Index height, width;
  Scaling scaling;
};

struct Shared {
  float amaxes[BY_COLUMN ? ACROSS : 1][TILE];
};

FK_KERNEL(quantise_tiles, THREADS, BY_COLUMN || sizeof(In) > 2 ? 2 : 4) {
  FK_SHARED(Shared, shared);
  const u32 columns = ceil_div(p.width, Index(TILE)), rows = ceil_div(p.height, Index(TILE));
  const u32 tile = block_from_end(), tile_column = tile % columns, tile_row = tile / columns % rows;
  const Place place = p.shape.locate(tile / columns / rows);
  const int down = thread_index() / ACROSS, across = thread_index() % ACROSS * 8;
  const Index row = Index(tile_row) * TILE + down * 8, column = Index(tile_column) * TILE + across;
  release_successor();
  wait_for_predecessors();

  Pack<In, 8> x[8];
  FK_UNROLL
  for (int i = 0; i < 8; ++i) {
    Row<const In> from = p.x.at(place);
    if constexpr (TRANSPOSED) {
      from = {from.data + (column + i) * from.step, p.x_stride};
      x[i] = load_padded<ALIGNED>(from, row, column + i < p.width ? p.height : 0);
    } else {
      from.data += (row + i) * p.x_stride;
      x[i] = load_padded<ALIGNED>(from, column, row + i < p.height ? p.width : 0);
    }
  }
  const auto number = [&](int i, int j) { return TRANSPOSED ? x[j][i] : x[i][j]; };

  Row<float> scales = p.scales.at(place);
  scales.data += tile_row * p.scales_stride;
  float inverses[8];
  if constexpr (BY_COLUMN) {
    FK_UNROLL
    for (int j = 0; j < 8; ++j) {
      float amax = 0.0f;
      FK_UNROLL
      for (int i = 0; i < 8; ++i) amax = amax_of(amax, number(i, j));
      shared.amaxes[down][across + j] = amax;
    }
    barrier();
    const int mine = thread_index();
    if (mine < TILE) {
      float amax = 0.0f;
      for (int i = 0; i < ACROSS; ++i) amax = amax_of(amax, shared.amaxes[i][mine]);
      const float scale = p.scaling.scale(amax);
      const Index at = Index(tile_column) * TILE + mine;
      if (at < p.width) scales.data[at * scales.step] = scale;
      shared.amaxes[0][mine] = 1.0f / scale;
    }
    barrier();
    FK_UNROLL
    for (int j = 0; j < 8; ++j) inverses[j] = shared.amaxes[0][across + j];
  } else {
    float amax = 0.0f;
    FK_UNROLL
    for (int i = 0; i < 8; ++i) amax = amax_of(amax, x[i]);
    const float scale = p.scaling.scale(team_amax<THREADS>(amax, shared.amaxes[0]));
    if (thread_index() == 0) scales.data[tile_column * scales.step] = scale;
    FK_UNROLL
    for (int j = 0; j < 8; ++j) inverses[j] = 1.0f / scale;
  }

  FK_UNROLL
  for (int i = 0; i < 8; ++i) {
    Row<u8> to = p.values.at(place);
    to.data += (row + i) * p.values_stride;
    const auto numbers = Quantised<8>::of([&](int j) { return number(i, j) * inverses[j]; });
    numbers.store<ALIGNED>(to, column, row + i < p.height ? p.width : 0);
  }
}
