// A row of logits that a whole block reads. Constants: T, VECTOR, THREADS.
#pragma once

struct Logits {
  Row<T> all;
  int classes, unaligned;  // The latter are those before the first whole vector.

  // The row starts so many elements past an aligned address.
  static FK_FUNCTION Logits of(Row<T> all, Index classes, Index start) {
    return {all, int(classes), int(smaller<Index>(-start & (VECTOR - 1), classes))};
  }
};

// Calls `visit(first class, logits)` for this thread's share of a row, with several loads in
// flight. What lies before the first whole vector, and after the last, is visited singly.
template <class Visit>
FK_FUNCTION void for_each_vector(const Logits& row, bool reads, Visit visit) {
  constexpr int AT_ONCE = 4, STRIDE = THREADS * VECTOR;
  const int whole = row.classes - (row.classes - row.unaligned) % VECTOR;
  if (thread_index() < row.unaligned) visit(thread_index(), row.all.load<1>(thread_index()));
  for (int first = row.unaligned + thread_index() * VECTOR; first < whole;
       first += AT_ONCE * STRIDE) {
    Pack<T, VECTOR> x[AT_ONCE] = {};
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      if (reads && first + i * STRIDE < whole) x[i] = row.all.load<VECTOR>(first + i * STRIDE);
    }
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * STRIDE < whole) visit(first + i * STRIDE, x[i]);
    }
  }
  const int last = whole + thread_index();
  if (last < row.classes) visit(last, row.all.load<1>(last));
}
