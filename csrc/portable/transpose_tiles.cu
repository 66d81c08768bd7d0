// to[..., row, column] = from[..., row, column], where `from` is contiguous along its rows and `to`
// along its columns. A block turns a square through shared memory, so both move in whole vectors.
// Constants: T, RANK, VECTOR, SIDE, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> from;  // Its step is from column to column.
  Rows<T> to;          // Its step is from row to row.
  Index rows, columns;
};

constexpr int ITEMS = SIDE * SIDE / VECTOR / THREADS;

struct Shared {
  T square[SIDE][SIDE + 4 / sizeof(T)];  // [column][row], padded against bank conflicts.
};

union Elements {
  Pack<T, VECTOR> vector;
  T at[VECTOR];
};

FK_KERNEL(transpose_tiles, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const u32 high = ceil_div<u32>(p.rows, SIDE), wide = ceil_div<u32>(p.columns, SIDE);
  const Index top = block_index() % high * SIDE, left = block_index() / high % wide * SIDE;
  const Place place = p.shape.locate(block_index() / high / wide);
  const auto line = [](int item) { return (item * THREADS + thread_index()) * VECTOR / SIDE; };
  const int along = thread_index() * VECTOR % SIDE;
  release_successor();
  wait_for_predecessors();

  Elements moved[ITEMS] = {};
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    const Index row = top + along, column = left + line(item);
    if (row < p.rows && column < p.columns)
      moved[item].vector = load<VECTOR>(p.from.at(place).data + column * p.from.step + row);
  }
  FK_UNROLL
  for (int n = 0; n < ITEMS * VECTOR; ++n)
    shared.square[line(n / VECTOR)][along + n % VECTOR] = moved[n / VECTOR].at[n % VECTOR];
  barrier();
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    const Index row = top + line(item), column = left + along;
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) moved[item].at[i] = shared.square[along + i][line(item)];
    if (row < p.rows && column < p.columns)
      store(p.to.at(place).data + row * p.to.step + column, moved[item].vector);
  }
}
