// Quantises x, or with GATED activation(x) * up, in blocks of BLOCK channels of one row.
//
// TEAM threads share a block and hold it in registers, ITEMS vectors of 8 each, so it is read once.
// Constants: Out (the dtype of x), FP4, POWER_OF_TWO, GATED, ALIGNED, RANK, BLOCK, BLOCKS (in a
// row), ITEMS, TEAM, THREADS, and activation_of().
#include "portable/quantised.h"
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const Out> x, up;
  Rows<u8> values;  // Null if only the scales are wanted.
  Rows<float> scales;
  Index width;
  Scaling scaling;
};

static_assert(THREADS % TEAM == 0 && (TEAM <= 32 || TEAM == THREADS));

struct Shared {
  float of_warp[THREADS / 32];
};

FK_KERNEL(quantise_rows, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const Index team = Index(block_from_end()) * (THREADS / TEAM) + thread_index() / TEAM;
  const Index row = team / BLOCKS;
  const int block = team % BLOCKS, member = thread_index() % TEAM;
  // Spare teams get an empty block, since every lane takes part in the shuffles.
  const Index end = row < p.shape.rows ? smaller(Index(block + 1) * BLOCK, p.width) : 0;
  const Place place = p.shape.locate(smaller(row, p.shape.rows - 1));
  const auto channel = [&](int item) { return Index(block) * BLOCK + (item * TEAM + member) * 8; };
  release_successor();
  wait_for_predecessors();

  Pack<Out, 8> x[ITEMS], up[ITEMS];
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    x[item] = load_padded<ALIGNED>(p.x.at(place), channel(item), end);
    if (GATED) up[item] = load_padded<ALIGNED>(p.up.at(place), channel(item), end);
  }
  float amax = 0.0f;
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if constexpr (GATED) {
      float gated[8];
      FK_UNROLL
      for (int i = 0; i < 8; ++i)
        gated[i] = rounded_to<Out>(activation_of(x[item][i], 0.0f)) * up[item][i];
      x[item] = Pack<Out, 8>::of(gated);
    }
    amax = amax_of(amax, x[item]);
  }

  const float scale = p.scaling.scale(team_amax<TEAM>(amax, shared.of_warp));
  const float inverse = 1.0f / scale;
  if (member == 0 && end) p.scales.at(place).data[block * p.scales.step] = scale;
  if (!p.values.data) return;
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    const auto numbers = Quantised<8>::of([&](int i) { return x[item][i] * inverse; });
    numbers.store<ALIGNED>(p.values.at(place), channel(item), end);
  }
}
