// Writes float32 matrices as the terms that ampere/gemm/split_floats.h multiplies. Along K, each
// RUN of numbers becomes a run of each term, and the last is filled up with zeros. K lies along the
// rows, or ACROSS them. A thread takes eight neighbours in a row.
// Constants: ACROSS, RUN, VECTOR (that x is loaded by), THREADS.
#include "ampere/gemm/terms.h"

struct Params {
  struct {
    const float* data;
    Index outer_stride, inner_stride, row_stride, step;
  } x;
  bf16* terms;
  Index inner_batches, rows, columns, padded_rows, row_items, items;
};

FK_KERNEL(split_terms, THREADS, 1) {
  const u32 item = block_index() * THREADS + thread_index(), line = item / u32(p.row_items);
  const u32 matrix = line / u32(p.padded_rows), row = line % u32(p.padded_rows);
  const u32 column = item % u32(p.row_items) * 8;
  release_successor();
  wait_for_predecessors();
  if (item >= p.items) return;

  const Index start = matrix / u32(p.inner_batches) * p.x.outer_stride +
                      matrix % u32(p.inner_batches) * p.x.inner_stride + row * p.x.row_stride;
  const Row<const float> x = {p.x.data + start, p.x.step};
  float rest[8];
  FK_UNROLL
  for (int first = 0; first < 8; first += VECTOR) {
    const bool present = row < p.rows && column + first < p.columns;
    const auto loaded = present ? x.load<VECTOR>(column + first) : Pack<float, VECTOR>{};
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) rest[first + i] = loaded[i] * TERM_GAIN;
  }
  const Index width = 8 * p.row_items;
  FK_UNROLL
  for (int term = TERMS - 1; term >= 0; --term) {
    const auto spread = [&](Index k) { return (k / RUN * TERMS + term) * RUN + k % RUN; };
    const auto rounded = Pack<bf16, 8>::of(rest);
    const Index place =
        ACROSS ? spread(line) * width + column : TERMS * line * width + spread(column);
    store_whole(p.terms + place, rounded);
    FK_UNROLL
    for (int i = 0; i < 8; ++i) rest[i] -= rounded[i];
  }
}
