// Rounds several dense float32 tensors to 16 bits, as autocast does to each layer's weights.
// A thread has ITEMS vectors of one tensor.
// Constants: T, TENSORS, VECTOR, ITEMS, THREADS.

struct Params {
  struct {
    GLOBAL const float* from;
    GLOBAL T* to;
    Index vectors, first_block;
  } tensors[TENSORS];
};

FK_KERNEL(cast_tensors, THREADS, 1) {
  int own = 0;
  FK_UNROLL
  for (int later = 1; later < TENSORS; ++later)
    own += block_index() >= p.tensors[later].first_block;
  const auto tensor = pick(p.tensors, own);
  const Index first = (block_index() - tensor.first_block) * ITEMS * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();

  // Spare threads read the last vector again: behind a branch, each load would be waited for.
  Pack<float, VECTOR> wide[ITEMS];
  FK_UNROLL
  for (int i = 0; i < ITEMS; ++i)
    wide[i] = load<VECTOR>(tensor.from + smaller(first + i * THREADS, tensor.vectors - 1) * VECTOR);
  FK_UNROLL
  for (int i = 0; i < ITEMS; ++i) {
    float values[VECTOR];
    FK_UNROLL
    for (int n = 0; n < VECTOR; ++n) values[n] = wide[i][n];
    if (first + i * THREADS < tensor.vectors)
      store<VECTOR>(tensor.to + (first + i * THREADS) * VECTOR, Pack<T, VECTOR>::of(values));
  }
}
