// softmax(scores(q k^T)) v for many queries, on mma.sync. The scores are never written out,
// and only the tiles of keys that the summary lists are read.
//
// A block takes a tile of one head's queries, and each warp STRIPS times 16 of them. A tile's
// values arrive while its scores are computed, and the next tile's keys while its values are
// weighed. Blocks are small, so several share a multiprocessor and hide one another's waits. That
// also suits many short sequences on Hopper. Constants: KEY_WIDTH, STRIPS, RESIDENT (blocks), and
// those of the headers.
#include "portable/attention/softmax.h"

constexpr int THREADS = 2 * QUERY_TILE / STRIPS;

#include "ampere/attention/products.h"

struct Params {
  Heads<const T> query, key, value;
  Problem problem;
};

struct Shared {
  Tile<QUERY_TILE, KEY_WIDTH> queries;
  Tile<KEY_TILE, KEY_WIDTH> keys;
  Tile<KEY_TILE, VALUE_WIDTH> values;
};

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
    add_scores(scores, shared.queries, 16 * STRIPS * warp, shared.keys, lane);
    await_copies<0>();
    barrier();  // The values are there, and every warp has read the keys.
    if (n < count) load(shared.keys, p.key, next);
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip].add_tile(scores[strip], visit);
      softmax[strip].update(weighted[strip]);
    }
    add_weighted(weighted, scores, shared.values, lane);
    if (n < count) barrier();  // Every warp has read the values.
    visit = next;
  }
  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) softmax[strip].store(weighted[strip]);
}
