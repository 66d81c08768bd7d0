// The gradient of attention's queries, or if OF_KEYS those of its keys and values, on mma.sync. A
// block takes a tile of one head, and computes the weights again. The next tile of the other side
// arrives meanwhile.
// Constants: RESIDENT (blocks), and those of the headers.
#include "portable/attention/gradients.h"

constexpr int THREADS = 2 * OWN_TILE;

#include "ampere/attention/products.h"

struct Params {
  Side own, other;
  Problem problem;
};

template <int TOKENS>
struct Tiles {
  Tile<TOKENS, KEY_WIDTH> scored;
  Tile<TOKENS, VALUE_WIDTH> weighted;

  FK_FUNCTION void load(const Side& side, int batch, int head, int tile, int tokens) {
    scored.load(side.scored, batch, head, tile, tokens);
    weighted.load(side.weighted, batch, head, tile, tokens);
  }
};

struct Shared {
  Tiles<OWN_TILE> own;
  Tiles<OTHER_TILE> others[2];
};

FK_KERNEL(attention_gradients, THREADS, RESIDENT) {
  FK_LARGE_SHARED(Shared, shared);
  const Problem& problem = p.problem;
  const Job job = problem.job_of(block_index());
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  release_successor();
  wait_for_predecessors();

  shared.own.load(p.own, job.batch, job.head, job.tile, problem.own_tokens());
  Gradients gradients(problem, job, warp, lane);
  KeyChannels of_own[1] = {};
  ValueChannels of_values[1] = {};
  int stage = 0;
  for (int member = 0; member < problem.query_heads(); ++member) {
    const int head = problem.query_head(job, member);
    const u32* list = problem.summary.list({job.batch, head, job.tile});
    const u32 count = list[0];
    const auto load_next = [&](Visit visit) {
      shared.others[stage ^= 1].load(p.other, job.batch, problem.other_head(head), visit.tile(),
                                     problem.other_tokens());
    };
    if (count > 0) load_next({list[1]});
    for (u32 n = 1; n <= count; ++n) {
      const Visit visit = {list[n]};
      const Tiles<OTHER_TILE>& other = shared.others[stage];
      const QueryPair* pairs =
          problem.pair_of(job.batch, head, OF_KEYS ? visit.tile() * OTHER_TILE : 0);
      if (OF_KEYS && lane < OTHER_TILE / 8) prefetch_nearest(pairs + 4 * lane);
      gradients.load_mask(head, visit);
      await_copies<0>();
      barrier();  // This tile is there, and every warp has read the one before.
      if (n < count) load_next({list[n + 1]});

      Scores scores[1] = {}, weights[1], of_weights[1] = {};
      add_scores(scores, shared.own.scored, 16 * warp, other.scored, lane);
      gradients.weigh(scores[0], head, visit, pairs, [&](int fragment, const float* four) {
        FK_UNROLL
        for (int i = 0; i < 4; ++i) weights[0][4 * fragment + i] = four[i];
      });
      if constexpr (OF_KEYS) add_weighted(of_values, weights, other.weighted, lane);
      add_scores(of_weights, shared.own.weighted, 16 * warp, other.weighted, lane);
      gradients.differentiate(scores[0], of_weights[0], visit, pairs);
      add_weighted(of_own, scores, other.scored, lane);
    }
  }
  await_copies<0>();
  gradients.store(of_own[0], of_values[0]);
}
