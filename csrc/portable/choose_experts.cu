// The K experts with the highest `share + bias`, among the best groups, and their weights.
//
// A block takes a token, and a thread an expert. The choice is exact: scores are rounded as eager
// rounds them, and a group's terms are summed from the highest down.
// Constants: T, Bias, Score, Out, EXPERTS, K, GROUPS, KEPT_GROUPS, GROUP_TERMS, NORMALISES, RANK,
// THREADS.
#include "portable/routing/ranks.h"
#include "portable/rows.h"

constexpr int GROUP_SIZE = EXPERTS / GROUPS;
static_assert(THREADS >= EXPERTS && GROUP_TERMS <= GROUP_SIZE && EXPERTS % GROUPS == 0);

struct Params {
  Shape shape;
  Rows<const T> shares;
  Rows<Out> weights;
  Rows<Index> ids;
  Row<const Bias> bias;
  Real excluded_score, eps, least_sum, scale;
};

struct Shared {
  alignas(16) u32 keys[THREADS];
  float group_terms[GROUPS][GROUP_TERMS];
  u32 group_keys[GROUPS];
  float chosen[K];
};

FK_FUNCTION float as_score(float x) { return to_float(from_float<Score>(x)); }

template <int COUNT>
FK_FUNCTION int rank_in_few(SHARED const u32* keys, int place) {
  int rank = 0;
  for (int i = 0; i < COUNT; ++i) rank += beats(keys[i], keys[place], i < place);
  return rank;
}

// Every thread of the block must call this. Spare threads repeat the last expert.
FK_FUNCTION bool is_in_kept_group(SHARED Shared& shared, float score) {
  const int thread = thread_index(), expert = smaller(thread, EXPERTS - 1);
  const int group = expert / GROUP_SIZE;
  shared.keys[thread] = key_of(score);
  barrier();
  const int rank = rank_in_few<GROUP_SIZE>(shared.keys + group * GROUP_SIZE, expert % GROUP_SIZE);
  if (thread < EXPERTS && rank < GROUP_TERMS) shared.group_terms[group][rank] = score;
  barrier();
  if (thread < GROUPS) {
    float total = 0.0f;
    for (int i = 0; i < GROUP_TERMS; ++i) total += shared.group_terms[thread][i];
    shared.group_keys[thread] = key_of(as_score(total));
  }
  barrier();
  return rank_in_few<GROUPS>(shared.group_keys, group) < KEPT_GROUPS;
}

FK_KERNEL(choose_experts, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), expert = smaller(thread, EXPERTS - 1);
  const Place place = p.shape.locate(block_index());
  release_successor();
  wait_for_predecessors();

  const float share = p.shares.at(place).load<1>(expert)[0];
  float score = p.bias.data ? as_score(share + p.bias.load<1>(expert)[0]) : share;
  if (KEPT_GROUPS < GROUPS && !is_in_kept_group(shared, score)) score = as_score(p.excluded_score);
  const u32 key = key_of(score);
  shared.keys[thread] = thread < EXPERTS ? key : 0;
  barrier();
  const int rank = rank_among<THREADS>(shared.keys, key, thread);
  const bool is_chosen = thread < EXPERTS && rank < K;
  if (is_chosen) shared.chosen[rank] = share;
  barrier();
  if (!is_chosen) return;

  float total = 1.0f;
  if constexpr (NORMALISES) {
    total = p.eps;
    for (int i = 0; i < K; ++i) total += shared.chosen[i];
    if (total < p.least_sum) total = p.least_sum;
  }
  p.weights.at(place).data[rank] = from_float<Out>(share / total * p.scale);
  p.ids.at(place).data[rank] = expert;
}
