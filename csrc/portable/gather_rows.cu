// y = the sum of K rows of z for each token, perhaps WEIGHTED, and if ADDS plus a residual. The
// terms are added in order, so results repeat exactly. A thread makes one vector.
//
// An assignment's row of z is the one that it was ROUTED to, or with BY_ID the one that its id
// names, or else its own number. An assignment that is skipped has zeros.
// Constants: T, Out, Weight, VECTORS (in a row), VECTOR, THREADS, EARLY_ROUTES, and those of the
// header.
#include "portable/routing/choices.h"

template <class Element>
struct Matrix {
  GLOBAL Element* data;
  Index row_stride, step;

  FK_FUNCTION Row<Element> at(Index row) const { return {data + row * row_stride, step}; }
};

struct Params {
  Matrix<const T> z;
  Routes routes;
  PerAssignment<Weight> weights;
  Matrix<const Out> residual;
  Matrix<Out> y;
  Index tokens;
};

FK_FUNCTION Index row_of(const Routes& routes, u32 assignment) {
  if constexpr (ROUTED) return routes.row<EARLY_ROUTES>(assignment);
  const Index expert = routes.choices.expert(assignment);
  return BY_ID || expert < 0 ? expert : Index(assignment);
}

FK_KERNEL(gather_rows, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  const u32 token = item / VECTORS, channel = item % VECTORS * VECTOR;
  Index rows[K];
  const auto find_rows = [&] {
    FK_UNROLL
    for (int j = 0; j < K; ++j)
      rows[j] = ROUTED || BY_ID || SKIPS ? row_of(p.routes, token * K + j) : 0;
  };
  release_successor();
  if (EARLY_ROUTES && item / VECTORS < p.tokens) find_rows();
  wait_for_predecessors();
  if (item / VECTORS >= p.tokens) return;

  // All is asked for before anything is used, so that the loads overlap.
  Pack<Out, VECTOR> residual = {};
  Pack<T, VECTOR> terms[K];
  float weights[K];
  if constexpr (ADDS) residual = p.residual.at(token).load<VECTOR>(channel);
  FK_UNROLL
  for (int j = 0; j < K; ++j) {
    weights[j] = WEIGHTED ? to_float(*p.weights.at(token * K + j)) : 1.0f;
    if (!ROUTED && !BY_ID) terms[j] = p.z.at(token * K + j).load<VECTOR>(channel);
  }
  if (!EARLY_ROUTES) find_rows();
  FK_UNROLL
  for (int j = 0; (ROUTED || BY_ID) && j < K; ++j)
    terms[j] = p.z.at(rows[j] < 0 ? 0 : rows[j]).load<VECTOR>(channel);

  float sums[VECTOR];
  FK_UNROLL
  for (int i = 0; i < VECTOR; ++i) {
    sums[i] = -0.0f;  // Unlike 0, this leaves a lone term as it is.
    FK_UNROLL
    for (int j = 0; j < K; ++j) sums[i] += weights[j] * (rows[j] < 0 ? 0.0f : terms[j][i]);
    if (ADDS) sums[i] += residual[i];
  }
  p.y.at(token).store(channel, Pack<Out, VECTOR>::of(sums));
}
