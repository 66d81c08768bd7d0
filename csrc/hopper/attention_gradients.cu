// The gradient of attention's 16-bit queries, or if OF_KEYS those of its keys and values. The
// weights are computed again, and only for the tiles that the summary lists.
//
// Blocks are persistent, and draw jobs from a counter. One thread keeps TMA filling a
// ring with each job's own tile and another with the tiles that it meets. Each of GROUPS warpgroups
// has 64 of the own tokens, and keeps their gradients in its registers.
//
// Constants: OWN_STAGES, STAGES, and those of the headers.
#include "hopper/attention/jobs.h"
#include "portable/attention/gradients.h"

constexpr int GROUPS = OWN_TILE / 64, CONSUMER_WARPS = 4 * GROUPS;

// The queries and the result's gradient, or the keys and the values.
struct MappedSide {
  TensorMap scored, weighted;
};

template <int TOKENS>
struct Tiles {
  Tile<TOKENS, KEY_WIDTH> scored;
  Tile<TOKENS, VALUE_WIDTH> weighted;

  FK_FUNCTION void load(const MappedSide& side, Job at, Barrier& full, int further_bytes = 0) {
    full.arrive_expecting(sizeof(Tiles) + further_bytes);
    scored.load(side.scored, at.batch, at.head, at.tile, full);
    weighted.load(side.weighted, at.batch, at.head, at.tile, full);
  }
};

struct Params {
  MappedSide own, other;
  Problem problem;
  Jobs jobs;
};

struct Shared {
  Tiles<OWN_TILE> own[OWN_STAGES];
  Tiles<OTHER_TILE> others[STAGES];
  QueryPair pairs[STAGES][OF_KEYS ? OTHER_TILE / 2 : 1];
  Ring<OWN_STAGES> own_ring;
  Ring<STAGES> other_ring;
  // These travel with the tiles. A job of no visits ends the block.
  Job jobs[OWN_STAGES];
  int counts[OWN_STAGES];
  Visit visits[STAGES];
  int heads[STAGES];
};

FK_FUNCTION void produce(const Params& p, Shared& shared) {
  const Problem& problem = p.problem;
  Cursor<OWN_STAGES> own;
  Cursor<STAGES> other;
  for (u32 index = block_index(); index < p.jobs.count; own.advance()) {
    const Job job = p.jobs.at<!OF_KEYS>(index);
    const auto list_of = [&](int member) {
      return problem.summary.list({job.batch, problem.query_head(job, member), job.tile});
    };
    int count = 0;
    FK_NO_UNROLL
    for (int member = 0; member < problem.query_heads(); ++member) count += *list_of(member);
    FK_NO_UNROLL
    for (int member = 0; member < problem.query_heads(); ++member) {
      const u32* list = list_of(member);
      const int head = problem.query_head(job, member), length = list[0];
      FK_NO_UNROLL
      for (int n = 1; n <= length; ++n, other.advance()) {
        const Visit visit = {list[n]};
        Barrier& full = shared.other_ring.full[other.stage];
        shared.other_ring.await_empty(other);
        shared.visits[other.stage] = visit, shared.heads[other.stage] = head;
        constexpr int PAIR_BYTES = OF_KEYS ? sizeof(shared.pairs[0]) : 0;
        shared.others[other.stage].load(
            p.other, {job.batch, problem.other_head(head), visit.tile()}, full, PAIR_BYTES);
        if (OF_KEYS) {
          load_bytes(shared.pairs[other.stage],
                     problem.pair_of(job.batch, head, visit.tile() * OTHER_TILE), PAIR_BYTES, full);
        }
        if (member > 0 || n > 1) continue;
        // The own tile's stage is the later to come free.
        shared.own_ring.await_empty(own);
        shared.jobs[own.stage] = job, shared.counts[own.stage] = count;
        const int own_head = BY_QUERY_HEAD ? job.head / int(problem.group) : job.head;
        shared.own[own.stage].load(p.own, {job.batch, own_head, job.tile},
                                   shared.own_ring.full[own.stage]);
      }
    }
    index = p.jobs.next(problem.summary);
  }
  shared.own_ring.await_empty(own);
  shared.counts[own.stage] = 0;
  shared.own_ring.full[own.stage].arrive();
}

struct Consumer {
  const Problem& p;
  Shared& shared;
  const int warp, lane;
  Cursor<OWN_STAGES> own;
  Cursor<STAGES> other;

  FK_FUNCTION void run() {
    for (;; own.advance()) {
      shared.own_ring.await_full(own);
      const int count = received(shared.counts[own.stage], lane);
      if (count == 0) break;
      Gradients gradients(p, received(shared.jobs[own.stage], lane), warp, lane);
      KeyChannels of_own = {};
      ValueChannels of_values = {};
      FK_NO_UNROLL
      for (int left = count; left > 0; --left, other.advance())
        add_tile(gradients, of_own, of_values, left == 1);
      gradients.store(of_own, of_values);
    }
  }

  // The weights are taken while the tensor cores compute their gradients, and the scores'
  // gradients while they add to those of the values.
  FK_FUNCTION void add_tile(Gradients& gradients, KeyChannels& of_own, ValueChannels& of_values,
                            bool last) {
    const Tiles<OTHER_TILE>& others = shared.others[other.stage];
    const QueryPair* pairs = shared.pairs[other.stage];
    Scores scores, of_weights;
    u32 weights[OTHER_TILE / 4], of_scores[OTHER_TILE / 4];
    shared.other_ring.await_full(other);
    start_scores(scores, shared.own[own.stage].scored, warp / 4, others.scored);
    start_scores(of_weights, shared.own[own.stage].weighted, warp / 4, others.weighted);
    const Visit visit = {received(shared.visits[other.stage].word, lane)};
    const int head = OF_KEYS ? received(shared.heads[other.stage], lane) : gradients.job.head;
    gradients.load_mask(head, visit);

    wgmma_await<1>();
    pin(scores);
    gradients.weigh(scores, head, visit, pairs, [&](int fragment, const float* four) {
      weights[2 * fragment] = round_pair<T>(four[0], four[1]);
      weights[2 * fragment + 1] = round_pair<T>(four[2], four[3]);
    });
    if constexpr (OF_KEYS) start_weighing(of_values, weights, others.weighted);

    wgmma_await<OF_KEYS>();
    pin(of_weights);
    if (last) shared.own_ring.release(own, lane);
    gradients.differentiate(scores, of_weights, visit, pairs);
    round_weights(of_scores, scores);
    start_weighing(of_own, of_scores, others.scored);

    wgmma_await<0>();
    pin(of_own);
    if constexpr (OF_KEYS) pin(of_values), warp_barrier();
    shared.other_ring.release(other, lane);
  }
};

FK_KERNEL(attention_gradients, 32 * (CONSUMER_WARPS + 4), 1) {
  FK_LARGE_SHARED(Shared, shared);
  release_successor();
  if (thread_index() == 0) {
    shared.own_ring.initialise(CONSUMER_WARPS);
    shared.other_ring.initialise(CONSUMER_WARPS);
  }
  take_roles<GROUPS>(
      [&] { produce(p, shared); },
      [&](int warp) { Consumer{p.problem, shared, warp, thread_index() % 32}.run(); });
}
