// Splits each float32 into three bfloat16 that add up to it, so that a GEMM with bfloat16
// weights can run on 16-bit tensor cores and lose nothing. A thread splits one vector.
// Constants: RANK, VECTORS (in a row), VECTOR, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const float> x;
  Rows<bf16> terms;  // The smallest: it comes first in the sum, before rounding could swallow it.
  Index term_stride;
};

FK_KERNEL(split_floats, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (item / VECTORS >= p.shape.rows) return;
  const Place place = p.shape.locate(item / VECTORS);
  const Index channel = item % VECTORS * VECTOR;

  const auto x = p.x.at(place).load<VECTOR>(channel);
  FK_UNROLL
  for (int term = 0; term < 3; ++term) {
    float values[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) values[i] = bf16_term(x[i], term);
    Row<bf16> to = p.terms.at(place);
    to.data += (2 - term) * p.term_stride;
    to.store(channel, Pack<bf16, VECTOR>::of(values));
  }
}
