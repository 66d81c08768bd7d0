// y = affine((x - mean) / sqrt(mean((x - mean)^2) + eps)) over the last axis; an RMS norm takes
// the mean as 0.
//
// TEAM threads share a row and hold it in registers, ITEMS vectors each, so it is read once.
// Constants: In, Out, NormAffine, NORM, RANK, VECTOR, ITEMS, TEAM, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const In> x;
  Rows<Out> y;
  Index width;
  NormAffine affine;
};

static_assert(THREADS % TEAM == 0 && (TEAM <= 32 || TEAM == THREADS));

struct Shared {
  float of_warp[2][THREADS / 32];  // One array for each sum, so that one barrier each is enough.
};

FK_FUNCTION float team_sum(float x, float* of_warp, int thread) {
  x = lane_sum<smaller(TEAM, 32)>(x);
  if constexpr (TEAM > 32) {
    if (thread % 32 == 0) of_warp[thread / 32] = x;
    barrier();
    x = lane_sum<TEAM / 32>(of_warp[thread % (TEAM / 32)]);
  }
  return x;
}

FK_KERNEL(norm_rows, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), width = p.width;
  const Index row = Index(block_index()) * (THREADS / TEAM) + thread / TEAM;
  // Spare teams repeat the last row, since every lane takes part in the shuffles.
  const Place place = p.shape.locate(smaller(row, p.shape.rows - 1));
  const auto channel = [&](int item) { return (item * TEAM + thread % TEAM) * VECTOR; };
  release_successor();
  wait_for_predecessors();

  Pack<In, VECTOR> x[ITEMS] = {};
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) < width) x[item] = p.x.at(place).load<VECTOR>(channel(item));
  }

  float mean = 0.0f;
  if constexpr (NORM == Norm::layer) {
    FK_UNROLL
    for (int i = 0; i < ITEMS * VECTOR; ++i) mean += x[i / VECTOR][i % VECTOR];
    mean = team_sum(mean, shared.of_warp[0], thread) / width;
  }
  float squares = 0.0f;
  FK_UNROLL
  for (int i = 0; i < ITEMS * VECTOR; ++i) {
    const float centred = x[i / VECTOR][i % VECTOR] - mean;
    if (channel(i / VECTOR) < width) squares += centred * centred;
  }
  const float scale =
      inverse_root(team_sum(squares, shared.of_warp[1], thread) / width + p.affine.eps);

  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) >= width || row >= p.shape.rows) break;
    const auto affine = p.affine.load<VECTOR>(channel(item));
    float y[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) y[i] = p.affine.apply((x[item][i] - mean) * scale, affine, i);
    p.y.at(place).store(channel(item), Pack<Out, VECTOR>::of(y));
  }
}
