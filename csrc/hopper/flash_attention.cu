// softmax(scores(q k^T)) v for many 16-bit queries. The scores are never written out, and only the
// tiles of keys that the summary lists are read.
//
// Blocks are persistent, and draw jobs from a counter. One thread keeps TMA filling
// rings of queries, keys and values; each of GROUPS warpgroups has 64 of a job's queries. A group
// takes the softmax of one tile while the tensor cores weigh the values of the tile before. With
// PING_PONG the groups also issue their wgmmas in turn, so one's softmax hides behind another's.
//
// A STAGED_BIAS has a ring too, and its tiles are loaded for the mixed visits.
//
// Constants: KEY_WIDTH, QUERY_STAGES, STAGES, BIAS_STAGES, PING_PONG, and those of the headers.
#include "ampere/fragments.h"
#include "hopper/attention/jobs.h"
#include "portable/attention/softmax.h"

constexpr int GROUPS = QUERY_TILE / 64, CONSUMER_WARPS = 4 * GROUPS;

struct Params {
  TensorMap query, key, value, bias;
  Problem problem;
  Jobs jobs;
};

struct Shared {
  Tile<QUERY_TILE, KEY_WIDTH> queries[QUERY_STAGES];
  Tile<KEY_TILE, KEY_WIDTH> keys[STAGES];
  Tile<KEY_TILE, VALUE_WIDTH> values[STAGES];
  Tile<STAGED_BIAS ? QUERY_TILE : 1, STAGED_BIAS ? KEY_TILE : 1> biases[BIAS_STAGES];
  Ring<QUERY_STAGES> query_ring;
  Ring<BIAS_STAGES> bias_ring;
  Ring<STAGES> key_ring, value_ring;
  // These travel with the queries and with the keys. A job of no visits ends the block.
  Job jobs[QUERY_STAGES];
  int counts[QUERY_STAGES];
  Visit visits[STAGES];
};

template <class Stage>
FK_FUNCTION void fill(Stage& stage, const TensorMap& map, int batch, int head, int tile,
                      Barrier& full, int channel = 0) {
  full.arrive_expecting(sizeof(Stage));
  stage.load(map, batch, head, tile, full, channel);
}

FK_FUNCTION void produce(const Params& p, Shared& shared) {
  Cursor<QUERY_STAGES> q;
  Cursor<STAGES> k, v;
  Cursor<BIAS_STAGES> b;
  for (u32 index = block_index(); index < p.jobs.count; q.advance()) {
    const Job job = p.jobs.at<true>(index);
    const u32* list = p.problem.summary.list(job);
    const int count = list[0], key_head = job.head / int(p.problem.group);
    Visit next = {list[1]};
    const auto load_keys = [&] {
      shared.key_ring.await_empty(k);
      shared.visits[k.stage] = next;
      fill(shared.keys[k.stage], p.key, job.batch, key_head, next.tile(),
           shared.key_ring.full[k.stage]);
      k.advance();
    };
    const auto load_bias = [&] {
      if (!STAGED_BIAS || !next.mixed()) return;
      shared.bias_ring.await_empty(b);
      fill(shared.biases[b.stage], p.bias, job.batch, job.head, job.tile,
           shared.bias_ring.full[b.stage], next.tile() * KEY_TILE);
      b.advance();
    };
    load_keys();
    shared.query_ring.await_empty(q);
    shared.jobs[q.stage] = job, shared.counts[q.stage] = count;
    fill(shared.queries[q.stage], p.query, job.batch, job.head, job.tile,
         shared.query_ring.full[q.stage]);
    load_bias();
    // Keys run a tile ahead of values, as the consumers do.
    for (int n = 1; n <= count; ++n, v.advance()) {
      const int tile = next.tile();
      if (n < count) {
        next = {list[n + 1]};
        load_keys();
      } else {
        index = p.jobs.next(p.problem.summary);
      }
      shared.value_ring.await_empty(v);
      fill(shared.values[v.stage], p.value, job.batch, key_head, tile,
           shared.value_ring.full[v.stage]);
      if (n < count) load_bias();
    }
  }
  shared.query_ring.await_empty(q);
  shared.counts[q.stage] = 0;
  shared.query_ring.full[q.stage].arrive();
}

struct Consumer {
  const Problem& p;
  Shared& shared;
  const int warp, lane;
  Cursor<QUERY_STAGES> q;
  Cursor<STAGES> k, v;
  Cursor<BIAS_STAGES> b;
  Scores scores;
  u32 weights[KEY_TILE / 4];
  Weighted weighted;

  FK_FUNCTION void run() {
    if (PING_PONG && warp / 4 == GROUPS - 1) pass_turn(0);
    for (;; q.advance()) {
      shared.query_ring.await_full(q);
      const int count = received(shared.counts[q.stage], lane);
      if (count == 0) break;
      attend(received(shared.jobs[q.stage], lane), count);
    }
    if (PING_PONG && warp / 4 == 0) await_turn(0);
  }

  FK_FUNCTION void attend(Job job, int count) {
    Softmax softmax(p, job, warp, lane);
    Visit visit = await_keys();
    start_scores();
    softmax.load_mask(visit);
    finish_scores<0>();
    softmax.add_tile(scores, visit, [&] { add_bias(); });
    round_weights(weights, scores);
    FK_UNROLL
    for (int n = 0; n < VALUE_COLUMNS / 2; ++n) weighted[n] = 0.0f;

    if (count > 1) visit = await_keys();
    FK_NO_UNROLL
    for (int n = 1; n < count; ++n) {
      if (PING_PONG) await_turn(warp / 4);
      start_scores();
      start_weighing();
      if (PING_PONG) pass_turn((warp / 4 + 1) % GROUPS);
      softmax.load_mask(visit);
      finish_scores<1>();
      softmax.add_tile(scores, visit, [&] { add_bias(); });
      // Without a branch here, the assembler moves the wait for the values above the softmax.
      pin(scores);
      if (n + 1 < count) visit = await_keys();
      finish_weighing();
      round_weights(weights, scores);
      softmax.update(weighted);
    }
    shared.query_ring.release(q, lane);
    start_weighing();
    finish_weighing();
    softmax.store(weighted);
  }

  FK_FUNCTION Visit await_keys() {
    shared.key_ring.await_full(k);
    return {received(shared.visits[k.stage].word, lane)};
  }

  FK_FUNCTION void start_scores() {
    ::start_scores(scores, shared.queries[q.stage], warp / 4, shared.keys[k.stage]);
  }

  template <int PENDING>
  FK_FUNCTION void finish_scores() {
    wgmma_await<PENDING>();
    pin(scores);
    shared.key_ring.release(k, lane);
    k.advance();
  }

  FK_FUNCTION void add_bias() {
    shared.bias_ring.await_full(b);
    const int row = 16 * warp + lane % 16;
    FK_UNROLL
    for (int key = 0; STAGED_BIAS && key < KEY_TILE; key += 16) {
      const int vector = (key % 64 / 8 + lane / 16) ^ lane % 8;
      Pack<T, 8> levels;
      load_fragments<false>(levels.words,
                            shared.biases[b.stage].boxes[key / 64] + 64 * row + 8 * vector);
      FK_UNROLL
      for (int i = 0; i < 8; ++i) scores[key / 2 + i] = with_bias(scores[key / 2 + i], levels[i]);
    }
    pin(scores);
    warp_barrier();
    shared.bias_ring.release(b, lane);
    b.advance();
  }

  FK_FUNCTION void start_weighing() {
    shared.value_ring.await_full(v);
    ::start_weighing(weighted, weights, shared.values[v.stage]);
  }

  FK_FUNCTION void finish_weighing() {
    wgmma_await<0>();
    pin(weighted);
    shared.value_ring.release(v, lane);
    v.advance();
  }
};

FK_KERNEL(flash_attention, 32 * (CONSUMER_WARPS + 4), 1) {
  FK_LARGE_SHARED(Shared, shared);
  release_successor();
  if (thread_index() == 0) {
    prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
    shared.query_ring.initialise(CONSUMER_WARPS);
    shared.key_ring.initialise(CONSUMER_WARPS);
    if (STAGED_BIAS) shared.bias_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
  }
  take_roles<GROUPS>(
      [&] { produce(p, shared); },
      [&](int warp) { Consumer{p.problem, shared, warp, thread_index() % 32}.run(); });
}
