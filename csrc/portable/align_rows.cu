// Copies rows that may start anywhere to rows that start at whole vectors, and so end in padding.
// A thread gathers one vector.
// Constants: T, RANK, VECTOR, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> from;
  Rows<T> to;
  Index width, vectors;  // Of a row.
};

FK_KERNEL(align_rows, THREADS, 1) {
  const u32 item = block_index() * THREADS + thread_index(), row = item / u32(p.vectors);
  const int channel = item % u32(p.vectors) * VECTOR, left = p.width - channel;
  release_successor();
  wait_for_predecessors();
  if (row >= p.shape.rows) return;
  const Place place = p.shape.locate(row);

  GLOBAL const T* first = p.from.at(place).data + channel;
  float values[VECTOR];
  FK_UNROLL
  for (int i = 0; i < VECTOR; ++i) values[i] = i < left ? to_float(first[i]) : 0.0f;
  p.to.at(place).store(channel, Pack<T, VECTOR>::of(values));
}
