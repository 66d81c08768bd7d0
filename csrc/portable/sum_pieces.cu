// For two results at once, adds up partials [splits, pieces, size] to [splits, size], in a fixed
// order. LANES lanes share a sum.
// Constants: Sum, LANES, THREADS.

struct Result {
  GLOBAL const float* pieces;
  GLOBAL Sum* sums;
  Index size;
};

struct Params {
  Result first, second;
  Index pieces, first_blocks;
};

FK_KERNEL(sum_pieces, THREADS, 1) {
  const bool is_first = block_index() < p.first_blocks;
  const Result result = is_first ? p.first : p.second;
  const Index block = block_index() - (is_first ? 0 : p.first_blocks), split = block_group();
  const Index item = (block * THREADS + thread_index()) / LANES;
  release_successor();
  wait_for_predecessors();

  // Spare lanes read the last item or partial again: behind a branch, each load would stall.
  constexpr int AT_ONCE = 16;
  GLOBAL const float* pieces =
      result.pieces + split * p.pieces * result.size + smaller(item, result.size - 1);
  float sum = 0.0f;
  for (int first = thread_index() % LANES; first < p.pieces; first += AT_ONCE * LANES) {
    float terms[AT_ONCE];
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i)
      terms[i] = pieces[smaller<int>(first + i * LANES, p.pieces - 1) * result.size];
    FK_UNROLL
    for (int i = 0; i < AT_ONCE; ++i) sum += first + i * LANES < p.pieces ? terms[i] : 0.0f;
  }
  sum = lane_sum<LANES>(sum);
  if (thread_index() % LANES == 0 && item < result.size)
    result.sums[split * result.size + item] = from_float<Sum>(sum);
}
