// Indexer logits, as indexer/problem.h describes them, for any dtypes and strides.
//
// A block takes one query and 64 keys, and each warp 16 of those. Operands are converted to T on
// their way to shared memory, HEAD_TILE heads at a time.
// Constants: Query, Key, HEAD_TILE, and those of the headers.
#include "portable/fp8.h"
#include "portable/indexer/problem.h"
#include "portable/tiles.h"

constexpr int TILE_KEYS = THREADS / 2, WARPS = THREADS / 32;
static_assert(TILE_KEYS == PAGE && STAGED_K == 32);

struct Params {
  Strided<const Query> query;  // The heads of one query are a matrix.
  Index query_stride;
  Strided<const Key> keys;
  Index depth;
  Problem problem;
};

struct Shared {
  StagedRow keys[TILE_KEYS], heads[HEAD_TILE];
};

template <class Element>
FK_FUNCTION float dequantised(Element x) {
  if constexpr (sizeof(Element) == 1) {
    return Fp8<Element>::decode(x);
  } else {
    return to_float(x);
  }
}

// Past the edge this reads the last row or channel again: behind a branch, each load would wait.
template <int ROWS, class Element>
FK_FUNCTION void stage(SHARED StagedRow* tile, const Remainder<Element>& x) {
  const int warp = thread_index() / 32, k = thread_index() % 32;
  Element elements[ROWS / WARPS];
  FK_UNROLL
  for (int i = 0; i < ROWS / WARPS; ++i) {
    const int row = smaller(i * WARPS + warp, x.rows - 1);
    elements[i] = x.data[row * x.row_stride + smaller(k, x.depth - 1) * x.depth_stride];
  }
  FK_UNROLL
  for (int i = 0; i < ROWS / WARPS; ++i)
    tile[i * WARPS + warp].at[k] = from_float<T>(k < x.depth ? dequantised(elements[i]) : 0.0f);
}

FK_KERNEL(indexer_logits, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const Problem& problem = p.problem;
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  const u32 tiles = ceil_div<Index>(problem.columns, TILE_KEYS), row = block_index() / tiles;
  const int batch = row / u32(problem.queries), query = row % u32(problem.queries);
  release_successor();
  wait_for_predecessors();

  const Range range = problem.range(batch, query);
  const int first_column = block_index() % tiles * TILE_KEYS;
  const int column = first_column + thread_index();
  if (CLEAN && thread_index() < TILE_KEYS && column < problem.columns && !range.has(column))
    *problem.logits.at(batch, query, column) = -FK_INFINITY;
  if (first_column >= range.end - range.shift) return;
  const int corner = first_column + range.shift, first_key = corner < 0 ? 0 : corner;
  const int keys = smaller(corner + TILE_KEYS, range.end) - first_key;
  if (first_key + keys <= range.start) return;
  const int home = problem.home(batch, first_key), first_row = problem.row_of(first_key);
  if (home < 0) {
    fail("a page is outside the cache");
    return;
  }

  const int mine = 16 * warp + lane / 4;  // This lane has that key, and the eighth after it.
  const auto scale_of = [&](int key) {
    return KeyScale(SCALED ? *problem.scales.at(home, first_row + smaller(key, keys - 1)) : 1.0f);
  };
  const KeyScale scales[2] = {scale_of(mine), scale_of(mine + 8)};
  float totals[2] = {};
  for (int first_head = 0; first_head < problem.heads; first_head += HEAD_TILE) {
    const int heads = problem.heads - first_head;
    float scores[HEAD_TILE / 2] = {};
    for (int k = 0; k < p.depth; k += STAGED_K) {
      const int depth = p.depth - k;
      GLOBAL const Query* head = p.query.at(batch, first_head, k) + query * p.query_stride;
      stage<HEAD_TILE, Query>(shared.heads, {head, p.query.row_stride, p.query.step, heads, depth});
      stage<TILE_KEYS, Key>(shared.keys, {p.keys.at(home, first_row, k), p.keys.row_stride,
                                          p.keys.step, keys, depth});
      barrier();
      add_products<HEAD_TILE>(scores, shared.keys + 16 * warp, shared.heads, lane);
      barrier();  // Every warp has read this step's tiles.
    }
    FK_UNROLL
    for (int n = 0; n < HEAD_TILE / 2; ++n) {
      const int head = n / 4 * 8 + lane % 4 * 2 + n % 2;
      const float weight = *problem.weights.at(batch, query, first_head + smaller(head, heads - 1));
      const float term = weight * scales[n / 2 % 2].rectified(settled(scores[n]));
      totals[n / 2 % 2] += head < heads ? term : 0.0f;
    }
  }
  FK_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float logit = lane_sum<4>(totals[half]) * scales[half].factor;
    const int key = first_key + mine + 8 * half;
    if (lane % 4 == 0 && key < first_key + keys && key >= range.start)
      *problem.logits.at(batch, query, key - range.shift) = logit;
  }
}
