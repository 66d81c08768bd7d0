// result[y] = the sum, maximum or minimum over x of expression(inputs): the reduction templates.
//
// Each group along x stores a partial result, and a second launch reduces those, so the order is
// fixed. Neighbouring threads and a vector's elements lie along x, or with COLUMNS along y.
// Constants: REDUCTION, COLUMNS, THREADS_X, THREADS_Y, PADDING, AT_ONCE, and those of the headers.
#include "portable/templates/operands.h"
#include "portable/templates/thread_mapping.h"

constexpr int THREADS = THREADS_X * THREADS_Y;

struct Params {
  Operands operands;
  Shares x, y;
};

struct Totals {
  float of[THREADS_Y][THREADS_X + PADDING];
};

FK_FUNCTION float neutral() {
  return REDUCTION == Reduction::sum   ? 0.0f
         : REDUCTION == Reduction::max ? -FK_INFINITY
                                       : FK_INFINITY;
}

FK_FUNCTION float combine(float a, float b) {
  return REDUCTION == Reduction::sum   ? a + b
         : REDUCTION == Reduction::max ? maximum(a, b)
                                       : minimum(a, b);
}

// Leaves the result of a row of threads in its first. Those that share a warp go first.
FK_FUNCTION float combine_threads(float total, SHARED float* row, int thread_x) {
  constexpr int LANES = COLUMNS ? 1 : smaller(THREADS_X & -THREADS_X, 32);
  constexpr int PARTS = THREADS_X / LANES, FAN_IN = 8;
  FK_UNROLL
  for (int mask = 1; mask < LANES; mask *= 2) total = combine(total, shuffle_xor(total, mask));
  const int own = thread_x % LANES ? PARTS : thread_x / LANES;
  FK_UNROLL
  for (int width = PARTS; width > 1; width = ceil_div(width, FAN_IN)) {
    if (width == PARTS) barrier();  // The row's previous result has been read.
    const int fewer = ceil_div(width, FAN_IN);
    if (own >= fewer && own < width) row[own] = total;
    barrier();
    FK_UNROLL
    for (int i = 1; i < FAN_IN; ++i) {
      if (own < fewer && own + i * fewer < width) total = combine(total, row[own + i * fewer]);
    }
  }
  return total;
}

// With more registers, too few threads would be resident to keep memory busy.
FK_KERNEL(reduce_expression, THREADS, 1024 / THREADS) {
  FK_SHARED(Totals, shared);
  constexpr int RESULTS = COLUMNS ? VECTOR : 1;
  const u32 groups_x = p.x.groups, groups_y = p.y.groups, own = thread_index();
  const u32 own_x = COLUMNS ? own / THREADS_Y : own % THREADS_X;
  const u32 own_y = COLUMNS ? own % THREADS_Y : own / THREADS_X;
  const u32 group_x = COLUMNS ? block_index() / groups_y : block_index() % groups_x;
  const u32 group_y = COLUMNS ? block_index() % groups_y : block_index() / groups_x;
  const ThreadMapping<THREADS_X> xs(p.operands.xs.count, p.x.longest, group_x, own_x);
  const ThreadMapping<THREADS_Y> ys(p.operands.ys.count, p.y.longest, group_y, own_y);
  release_successor();
  wait_for_predecessors();

  // Threads without a result of their own go along, since all must reach the barriers.
  FK_NO_UNROLL
  for (u32 trip = 0; trip < u32(p.y.longest); ++trip) {
    const bool has_result = ys.has(ys.first, trip);
    const u32 y = ys.at(ys.first, trip);
    float totals[VECTOR];
    FK_UNROLL
    for (int n = 0; n < VECTOR; ++n) totals[n] = neutral();
    FK_NO_UNROLL
    for (u32 x = xs.first; has_result && x < xs.end; x += AT_ONCE * xs.STEP) {
      Values values[AT_ONCE];
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) p.operands.read(values[i], xs.at(x, i), y);
      FK_UNROLL
      for (int i = 0; i < AT_ONCE * VECTOR; ++i) {
        const float term = p.operands.evaluate(values[i / VECTOR], i % VECTOR);
        totals[i % VECTOR] = combine(totals[i % VECTOR], xs.has(x, i / VECTOR) ? term : neutral());
      }
    }
    FK_UNROLL
    for (int n = RESULTS; n < VECTOR; ++n) totals[0] = combine(totals[0], totals[n]);
    FK_UNROLL
    for (int n = 0; n < RESULTS; ++n)
      totals[n] = combine_threads(totals[n], shared.of[own_y], own_x);
    if (has_result && own_x == 0) p.operands.write<RESULTS>(totals, 0, y, group_x);
  }
}
