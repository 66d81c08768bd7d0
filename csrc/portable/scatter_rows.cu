// Copies each token to the rows of its K assignments. A thread copies one vector.
// Constants: T, RANK, VECTORS (in a row), VECTOR, THREADS, and those of the header.
#include "portable/routing/choices.h"
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> x;
  Routes routes;
  GLOBAL T* y;
};

FK_KERNEL(scatter_rows, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  const u32 token = item / VECTORS, channel = item % VECTORS * VECTOR;
  release_successor();
  wait_for_predecessors();
  if (item / VECTORS >= p.shape.rows) return;

  const auto values = p.x.at(p.shape.locate(token)).load<VECTOR>(channel);
  Index rows[K];
  FK_UNROLL
  for (int j = 0; j < K; ++j) rows[j] = p.routes.row(token * K + j);
  FK_UNROLL
  for (int j = 0; j < K; ++j) {
    if (rows[j] >= 0) store(p.y + rows[j] * (VECTORS * VECTOR) + channel, values);
  }
}
