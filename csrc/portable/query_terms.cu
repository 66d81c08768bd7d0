// Fills attention/query_terms.h for each query, and for the spare ones that end the last tile.
// Eight lanes share a query.
// Constants: T, Result, VALUE_WIDTH, VECTOR, NAN_IF_EMPTY, THREADS.
#include "portable/attention/query_terms.h"

#include "portable/attention/heads.h"

struct Params {
  Heads<const Result> result;
  Heads<const T> incoming;
  Heads<const float> log_sum_exp;
  Heads<float> sums;
  GLOBAL QueryPair* pairs;
  Index heads, queries, padded_queries;
};

FK_KERNEL(query_terms, THREADS, 1) {
  const u32 index = block_index() * (THREADS / 8) + thread_index() / 8;
  const u32 of_batch = index / u32(p.padded_queries);
  const int batch = of_batch / u32(p.heads), head = of_batch % u32(p.heads);
  const int query = index % u32(p.padded_queries);
  const bool present = query < p.queries;
  release_successor();
  wait_for_predecessors();

  float sum = 0.0f;
  FK_UNROLL
  for (int first = 0; first < VALUE_WIDTH; first += 8 * VECTOR) {
    const int channel = first + thread_index() % 8 * VECTOR;
    if (!present || channel >= VALUE_WIDTH) continue;
    const auto y = p.result.at(batch, head, query).load<VECTOR>(channel);
    const auto gradient = p.incoming.at(batch, head, query).load<VECTOR>(channel);
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) sum += y[i] * gradient[i];
  }
  sum = lane_sum<8>(sum);
  if (thread_index() % 8) return;

  float rounded = FK_INFINITY, remainder = 0.0f;
  if (present) {
    const auto terms = p.log_sum_exp.at(batch, head, query);
    rounded = terms.data[0], remainder = terms.data[terms.step];
    if (rounded == -FK_INFINITY) rounded = NAN_IF_EMPTY ? bits_as_float(~0u) : FK_INFINITY;
    *p.sums.at(batch, head, query).data = sum;
  }
  GLOBAL QueryPair* pair = p.pairs + index / 2;
  pair->usual.shifts[index % 2] = rounded * LOG2_E, pair->usual.sums[index % 2] = sum;
  pair->rounded[index % 2] = rounded, pair->remainders[index % 2] = remainder;
}
