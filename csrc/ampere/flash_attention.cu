// softmax(scores(q k^T)) v for many 16-bit queries, on mma.sync. The scores are never written out,
// and only the tiles of keys that the summary lists are read.
//
// A block takes a tile of one head's queries, and each warp STRIPS times 16 of them. A tile's
// values arrive while its scores are computed, and the next tile's keys while its values are
// weighed. Blocks are small, so several share a multiprocessor and hide one another's waits. That
// also suits many short sequences on Hopper. Constants: KEY_WIDTH, STRIPS, RESIDENT (blocks), and
// those of the headers.
#include "ampere/fragments.h"
#include "portable/attention/softmax.h"

constexpr int THREADS = 2 * QUERY_TILE / STRIPS;

struct Params {
  Heads<const T> query, key, value;
  Problem problem;
};

// Some tokens of a head. A spare vector in each row keeps ldmatrix free of bank conflicts.
template <int TOKENS, int WIDTH>
struct Tile {
  static constexpr int VECTORS = ceil_div(WIDTH, 16) * 2;
  Pack<T, 8> rows[TOKENS][VECTORS + 1];

  // What lies past the last token or channel becomes zero.
  FK_FUNCTION void load(const Heads<const T>& x, int batch, int head, int tile, int tokens) {
    const T* first = x.at(batch, head, tile * TOKENS).data;
    const u32 left = tokens - tile * TOKENS;
    FK_UNROLL
    for (u32 start = 0; start < TOKENS * VECTORS; start += THREADS) {
      const u32 token = (start + thread_index()) / VECTORS,
                vector = (start + thread_index()) % VECTORS;
      const bool present = token < left && 8 * vector < WIDTH;
      if (TOKENS * VECTORS % THREADS == 0 || token < TOKENS)
        copy_vector(&rows[token][vector],
                    present ? first + token * x.token_stride + 8 * vector : first, present);
    }
    commit_copies();
  }
};

struct Shared {
  Tile<QUERY_TILE, KEY_WIDTH> queries;
  Tile<KEY_TILE, KEY_WIDTH> keys;
  Tile<KEY_TILE, VALUE_WIDTH> values;
};

// accumulators[16 x 16] += a b, where `b` is two fragments of eight columns.
FK_FUNCTION void multiply(float* accumulators, const u32 (&a)[4], const u32 (&b)[4]) {
  mma<T>(accumulators, a, {b[0], b[1]}), mma<T>(accumulators + 4, a, {b[2], b[3]});
}

FK_FUNCTION void add_scores(Scores (&scores)[STRIPS], const Shared& shared, int warp, int lane) {
  FK_UNROLL
  for (int vector = 0; vector < shared.keys.VECTORS; vector += 2) {
    u32 queries[STRIPS][4], keys[4];
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      const int query = 16 * (STRIPS * warp + strip) + lane % 16;
      load_fragments<false>(queries[strip], &shared.queries.rows[query][vector + lane / 16]);
    }
    FK_UNROLL
    for (int key = 0; key < KEY_TILE; key += 16) {
      load_fragments<false>(
          keys, &shared.keys.rows[key + lane / 16 * 8 + lane % 8][vector + lane / 8 % 2]);
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip)
        multiply(scores[strip] + key / 2, queries[strip], keys);
    }
  }
}

FK_FUNCTION void add_weighted(Weighted (&weighted)[STRIPS], const Scores (&weights)[STRIPS],
                              const Shared& shared, int lane) {
  FK_UNROLL
  for (int key = 0; key < KEY_TILE; key += 16) {
    Pack<T, 8> rounded[STRIPS];
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip)
      rounded[strip] = Pack<T, 8>::of(weights[strip] + key / 2);
    FK_UNROLL
    for (int vector = 0; vector < shared.values.VECTORS; vector += 2) {
      u32 values[4];
      load_fragments<true>(values, &shared.values.rows[key + lane % 16][vector + lane / 16]);
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip)
        multiply(weighted[strip] + 4 * vector, rounded[strip].words, values);
    }
  }
}

FK_KERNEL(flash_attention, THREADS, RESIDENT) {
  FK_LARGE_SHARED(Shared, shared);
  const Problem& problem = p.problem;
  const u32 query_tiles = ceil_div<u32>(problem.queries, QUERY_TILE), heads = problem.heads;
  const u32 of_batch = block_index() / query_tiles;
  const Job job = {int(of_batch / heads), int(of_batch % heads),
                   int(query_tiles - 1 - block_index() % query_tiles)};
  const int key_head = u32(job.head) / u32(problem.group);
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  const auto load = [&](auto& tile, const Heads<const T>& x, Visit visit) {
    tile.load(x, job.batch, key_head, visit.tile(), problem.keys);
  };
  release_successor();
  wait_for_predecessors();

  shared.queries.load(p.query, job.batch, job.head, job.tile, problem.queries);
  const u32* list = problem.summary.list(job);
  const u32 count = list[0];
  Visit visit = {list[1]};
  load(shared.keys, p.key, visit);
  Softmax softmax[] = {{problem, job, STRIPS * warp, lane},
                       {problem, job, STRIPS * warp + 1, lane}};
  Weighted weighted[STRIPS] = {};
  for (u32 n = 1; n <= count; ++n) {
    const Visit next = {list[smaller(n + 1, count)]};
    load(shared.values, p.value, visit);
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) softmax[strip].load_mask(visit);
    await_copies<1>();
    barrier();
    Scores scores[STRIPS] = {};
    add_scores(scores, shared, warp, lane);
    await_copies<0>();
    barrier();  // The values are there, and every warp has read the keys.
    if (n < count) load(shared.keys, p.key, next);
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip].add_tile(scores[strip], visit);
      softmax[strip].update(weighted[strip]);
    }
    add_weighted(weighted, scores, shared, lane);
    if (n < count) barrier();  // Every warp has read the values.
    visit = next;
  }
  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) softmax[strip].store(weighted[strip]);
}
