// result = expression(the sum of partials [splits, M, N], inputs), after a staged_product with
// split-K. A thread adds up one vector, in order.
// Constants: THREADS, AT_ONCE, and those of the header.
#include "portable/templates/operands.h"

struct Params {
  Operands operands;
  GLOBAL const float* pieces;
  Index depth;
};

FK_KERNEL(finish_product, THREADS, 1) {
  const Index across = p.operands.xs.count, vectors = across * p.operands.ys.count;
  const Index own = Index(block_index()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (own >= vectors) return;

  float sums[VECTOR] = {};
  FK_NO_UNROLL
  for (int first = 0; first < p.depth; first += AT_ONCE) {
    float terms[AT_ONCE][VECTOR];
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      const Index piece = smaller<Index>(first + i, p.depth - 1);
      read_run<VECTOR, VECTOR != 3>(terms[i], p.pieces + (piece * vectors + own) * VECTOR);
    }
    FK_UNROLL
    for (int i = 0; i < AT_ONCE * VECTOR; ++i)
      sums[i % VECTOR] += first + i / VECTOR < p.depth ? terms[i / VECTOR][i % VECTOR] : 0.0f;
  }
  p.operands.finish(sums, own % across, own / across);
}
