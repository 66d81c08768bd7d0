// The gradient of attention's queries, or if OF_KEYS those of its keys and values, in any dtype and
// with any strides. A block takes a tile of one head, and computes the weights again.
// Constants: those of the headers.
#include "portable/attention/gradients.h"
#include "portable/attention/staged.h"

static_assert(OWN_TILE == OWN_TOKENS && OTHER_TILE == OTHER_TOKENS);

struct Params {
  Side own, other;
  Problem problem;
};

FK_KERNEL(attention_gradients, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const Problem& problem = p.problem;
  const Job job = problem.job_of(block_index());
  const auto own = [&](const Heads<const T>& x) {
    return Tokens::of(x, job.batch, job.head, job.tile * OWN_TILE, problem.own_tokens());
  };
  release_successor();
  wait_for_predecessors();

  Gradients gradients(problem, job, thread_index() / 32, thread_index() % 32);
  KeyChannels of_own = {};
  ValueChannels of_values = {};
  for (int member = 0; member < problem.query_heads(); ++member) {
    const int head = problem.query_head(job, member);
    GLOBAL const u32* list = problem.summary.list({job.batch, head, job.tile});
    for (u32 n = 1; n <= list[0]; ++n) {
      const Visit visit = {list[n]};
      const int first = visit.tile() * OTHER_TILE;
      const auto other = [&](const Heads<const T>& x) {
        return Tokens::of(x, job.batch, problem.other_head(head), first, problem.other_tokens());
      };
      GLOBAL const QueryPair* pairs = problem.pair_of(job.batch, head, OF_KEYS ? first : 0);
      gradients.load_mask(head, visit);
      Scores scores = {}, of_weights = {}, weights;
      add_scores<KEY_WIDTH>(scores, own(p.own.scored), other(p.other.scored), shared);
      add_scores<VALUE_WIDTH>(of_weights, own(p.own.weighted), other(p.other.weighted), shared);
      gradients.weigh(scores, head, visit, pairs, [&](int fragment, const float* four) {
        FK_UNROLL
        for (int i = 0; i < 4; ++i) weights[4 * fragment + i] = four[i];
      });
      if constexpr (OF_KEYS)
        add_weighted<VALUE_WIDTH>(of_values, weights, other(p.other.weighted), shared);
      gradients.differentiate(scores, of_weights, visit, pairs);
      add_weighted<KEY_WIDTH>(of_own, scores, other(p.other.scored), shared);
    }
  }
  gradients.store(of_own, of_values);
}
