// softmax(scores(q k^T)) v for many 16-bit queries. The scores are never written out, and only the
// tiles of keys that the summary lists are read.
//
// Blocks are persistent, and draw jobs from a counter. One thread keeps the copy engine filling
// rings of queries, keys and values; each of GROUPS warpgroups has 64 of a job's queries. A group
// takes the softmax of one tile while the tensor cores weigh the values of the tile before. With
// TURNS the groups also issue their products in turn, so one's softmax hides behind another's.
//
// Constants: KEY_WIDTH, QUERY_STAGES, STAGES, TURNS, and those of the headers.
#include "hopper/copy_engine.h"
#include "hopper/ring.h"
#include "hopper/wgmma.h"
#include "portable/attention/softmax.h"

constexpr int GROUPS = QUERY_TILE / 64, CONSUMER_WARPS = 4 * GROUPS;
constexpr int KEY_BOXES = (KEY_WIDTH + 63) / 64, VALUE_BOXES = (VALUE_WIDTH + 63) / 64;
constexpr int QUERY_BOX_BYTES = QUERY_TILE * 128, KEY_BOX_BYTES = KEY_TILE * 128;

struct Params {
  TensorMap query, key, value;
  Problem problem;
  Index blocks, jobs;
  Index section;  // How many heads are worked on together: their keys and values fit in L2.
};

struct Shared {
  T queries[QUERY_STAGES][KEY_BOXES][QUERY_TILE * 64];
  T keys[STAGES][KEY_BOXES][KEY_TILE * 64];
  T values[STAGES][VALUE_BOXES][KEY_TILE * 64];
  Ring<QUERY_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  // These travel with the queries and with the keys. A job of no visits ends the block.
  Job jobs[QUERY_STAGES];
  int counts[QUERY_STAGES];
  Visit visits[STAGES];
};

// Within a section the last queries go first: under a causal mask they have the most keys.
FK_FUNCTION Job job_at(const Params& p, u32 index) {
  const u32 query_tiles = ceil_div<u32>(p.problem.queries, QUERY_TILE), heads = p.problem.heads;
  const u32 first = index / (query_tiles * u32(p.section)) * u32(p.section);
  const u32 size = smaller<u32>(p.section, p.problem.batches * heads - first);
  const u32 within = index - first * query_tiles, head = first + within % size;
  return {int(head / heads), int(head % heads), int(query_tiles - 1 - within / size)};
}

template <int BOXES, int ELEMENTS>
FK_FUNCTION void load_tile(T (&boxes)[BOXES][ELEMENTS], const TensorMap& map, int batch, int head,
                           int token, Barrier& full) {
  full.arrive_expecting(sizeof(boxes));
  FK_UNROLL
  for (int box = 0; box < BOXES; ++box)
    load_box(boxes[box], map, {64 * box, token, head, batch}, full);
}

FK_FUNCTION void produce(const Params& p, Shared& shared) {
  Cursor<QUERY_STAGES> q;
  Cursor<STAGES> k, v;
  for (u32 index = block_index(); index < p.jobs; q.advance()) {
    const Job job = job_at(p, index);
    const u32* list = job.list(p.problem);
    const int count = list[0], key_head = job.head / int(p.problem.group);
    Visit next = {list[1]};
    const auto load_keys = [&] {
      shared.key_ring.await_empty(k);
      shared.visits[k.stage] = next;
      load_tile(shared.keys[k.stage], p.key, job.batch, key_head, next.first_key(),
                shared.key_ring.full[k.stage]);
      k.advance();
    };
    load_keys();
    shared.query_ring.await_empty(q);
    shared.jobs[q.stage] = job, shared.counts[q.stage] = count;
    load_tile(shared.queries[q.stage], p.query, job.batch, job.head, job.query_tile * QUERY_TILE,
              shared.query_ring.full[q.stage]);
    // Keys run a tile ahead of values, as the consumers do.
    for (int n = 1; n <= count; ++n, v.advance()) {
      const int first_key = next.first_key();
      if (n < count) {
        next = {list[n + 1]};
        load_keys();
      } else {
        index = p.blocks + take_ticket(p.problem.summary.counter, p.jobs - 1);
      }
      shared.value_ring.await_empty(v);
      load_tile(shared.values[v.stage], p.value, job.batch, key_head, first_key,
                shared.value_ring.full[v.stage]);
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
  Scores scores;
  u32 weights[KEY_TILE / 4];
  Weighted weighted;

  FK_FUNCTION void run() {
    if (TURNS && warp / 4 == GROUPS - 1) pass_turn(0);
    for (;; q.advance()) {
      shared.query_ring.await_full(q);
      const int count = received(shared.counts[q.stage]);
      if (count == 0) break;
      const Job& job = shared.jobs[q.stage];
      attend({received(job.batch), received(job.head), received(job.query_tile)}, count);
    }
    if (TURNS && warp / 4 == 0) await_turn(0);
  }

  FK_FUNCTION void attend(Job job, int count) {
    Softmax softmax(p, job, warp, lane);
    Visit visit = await_keys();
    start_scores();
    softmax.load_mask(visit);
    finish_scores<0>();
    softmax.add_tile(scores, visit);
    round_weights();
    FK_UNROLL
    for (int n = 0; n < VALUE_COLUMNS / 2; ++n) weighted[n] = 0.0f;

    if (count > 1) visit = await_keys();
    FK_NO_UNROLL
    for (int n = 1; n < count; ++n) {
      if (TURNS) await_turn(warp / 4);
      start_scores();
      start_weighing();
      if (TURNS) pass_turn((warp / 4 + 1) % GROUPS);
      softmax.load_mask(visit);
      finish_scores<1>();
      softmax.add_tile(scores, visit);
      // Without a branch here, the assembler moves the wait for the values above the softmax.
      pin(scores);
      if (n + 1 < count) visit = await_keys();
      finish_weighing();
      round_weights();
      softmax.update(weighted);
    }
    shared.query_ring.release(q, lane);
    start_weighing();
    finish_weighing();
    softmax.store(weighted);
  }

  FK_FUNCTION Visit await_keys() {
    shared.key_ring.await_full(k);
    return {received(shared.visits[k.stage].word)};
  }

  // Only the lane that releases a stage reads what travels with it.
  template <class Word>
  FK_FUNCTION Word received(const Word& word) const {
    return float_as_bits(shuffle(bits_as_float(lane == 0 ? word : 0), 0));
  }

  FK_FUNCTION void start_scores() {
    const SharedMatrix<false> queries(shared.queries[q.stage][0] + warp / 4 * 64 * 64),
        keys(shared.keys[k.stage]);
    begin_products();
    FK_UNROLL
    for (int channel = 0; channel < KEY_WIDTH; channel += 16) {
      const int box = channel / 64, bytes = channel % 64 * 2;
      multiply(scores, queries + (box * QUERY_BOX_BYTES + bytes),
               keys + (box * KEY_BOX_BYTES + bytes), channel > 0);
    }
    commit_products();
  }

  template <int PENDING>
  FK_FUNCTION void finish_scores() {
    await_products<PENDING>();
    pin(scores);
    shared.key_ring.release(k, lane);
    k.advance();
  }

  // Two fragments of scores are one left operand of the next product.
  FK_FUNCTION void round_weights() {
    FK_UNROLL
    for (int i = 0; i < KEY_TILE / 4; ++i)
      weights[i] = round_pair<T>(scores[2 * i], scores[2 * i + 1]);
  }

  FK_FUNCTION void start_weighing() {
    const SharedMatrix<true> values(shared.values[v.stage], KEY_BOX_BYTES);
    shared.value_ring.await_full(v);
    pin(weights), pin(weighted);
    begin_products();
    FK_UNROLL
    for (int key = 0; key < KEY_TILE; key += 16)
      multiply(weighted, weights + key / 4, values + key * 128, true);
    commit_products();
  }

  FK_FUNCTION void finish_weighing() {
    await_products<0>();
    pin(weighted);
    shared.value_ring.release(v, lane);
    v.advance();
  }
};

FK_KERNEL(flash_attention, 32 * (CONSUMER_WARPS + 4), 1) {
  FK_LARGE_SHARED(Shared, shared);
  const int warp = uniform_warp();
  release_successor();
  if (thread_index() == 0) {
    prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
    shared.query_ring.initialise(CONSUMER_WARPS);
    shared.key_ring.initialise(CONSUMER_WARPS);
    shared.value_ring.initialise(CONSUMER_WARPS);
    publish_barriers();
  }
  barrier();
  wait_for_predecessors();

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<GROUPS == 2 ? 40 : 32>();
    if (warp == CONSUMER_WARPS && is_leader()) produce(p, shared);
  } else {
    grow_registers<GROUPS == 2 ? 232 : 160>();
    Consumer{p.problem, shared, warp, thread_index() % 32}.run();
  }
}
