// Writes a narrow weight out, in any format that the GEMV reads. A thread takes one vector.
// Constants: T, VECTOR, VECTORS (in a row), THREADS, FK_WEIGHTS, and those of the headers.
#include "portable/few_rows/layer.h"
#include FK_WEIGHTS

struct Params {
  Layer layer;
  GLOBAL T* y;
  Index rows;
};

FK_KERNEL(expand_weight, THREADS, 1) {
  // Spare threads repeat the last vector, since a format may need its whole warp.
  const u32 own = block_index() * THREADS + thread_index();
  const u32 item = smaller<u32>(own, p.rows * VECTORS - 1);
  release_successor();
  wait_for_predecessors();
  const Weights weights =
      Weights::at(Weights::source(p.layer.row(item / VECTORS), item % VECTORS * VECTOR), 0);
  FK_UNROLL
  for (int first = 0; first < VECTOR; first += 8) {
    float values[8];
    FK_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = weights[first + i];
    if (own == item) store_whole(p.y + Index(item) * VECTOR + first, Pack<T, 8>::of(values));
  }
}
