// The K highest of each row's scores, from the highest down, with their softmax.
//
// A block takes a row, and a thread a score.
// Constants: T, Out, Id, EXPERTS, K, NORMALISES, RANK, THREADS.
#include "portable/routing/ranks.h"
#include "portable/rows.h"

static_assert(THREADS >= EXPERTS && THREADS % 32 == 0);

struct Params {
  Shape shape;
  Rows<const T> scores;
  Rows<Out> weights;
  Rows<Id> ids;
};

struct Shared {
  alignas(16) u32 keys[THREADS];
  float sorted[EXPERTS];
};

FK_KERNEL(top_k, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int expert = thread_index(), lane = expert % 32;
  const Place place = p.shape.locate(block_index());
  release_successor();
  wait_for_predecessors();

  const float score = p.scores.at(place).load<1>(smaller(expert, EXPERTS - 1))[0];
  const u32 key = key_of(score);
  shared.keys[expert] = expert < EXPERTS ? key : 0;
  barrier();
  const int rank = rank_among<THREADS>(shared.keys, key, expert);
  if (expert < EXPERTS) shared.sorted[rank] = score;
  barrier();

  const float peak = shared.sorted[0];
  float total = 0.0f;
  for (int i = lane; i < (NORMALISES ? K : EXPERTS); i += 32)
    total += expf(shared.sorted[i] - peak);
  total = lane_sum<32>(total);
  if (expert >= EXPERTS || rank >= K) return;
  p.weights.at(place).data[rank] = from_float<Out>(expf(score - peak) / total);
  p.ids.at(place).data[rank] = expert;
}
