// Indexer logits, as portable/indexer/problem.h describes them, for e4m3fn or 16-bit operands.
//
// Blocks are persistent. The heads of QUERIES queries stay in shared memory as a GEMM's columns
// while one warp streams keys past them. Each of two warpgroups takes 64 keys of a stage as its
// rows, so a lane can add up heads in its own registers. They ping-pong: one adds while the other
// multiplies. The three spare warps store -inf. To TMA all operands are T, so 8-bit
// ones are in pairs.
//
// Constants: T, FP8, BOXES (of 128 bytes, in a row), HEADS, HEAD_SLOTS (those, padded),
// STAGES, QUERY_STAGES, and those of the headers.
#include "ampere/fragments.h"
#include "hopper/ring.h"
#include "hopper/tma.h"
#include "hopper/wgmma.h"

constexpr int GROUPS = 2, STAGE_KEYS = 64 * GROUPS, COLUMNS = QUERIES * HEAD_SLOTS, BOX_WIDTH = 64;
constexpr int CONSUMER_WARPS = 4 * GROUPS, CLEANERS = 3, CLEANED_AT_ONCE = 2048;
constexpr int PAIRS = ceil_div(QUERIES, 2), LANE_HEADS = HEAD_SLOTS / 4;
static_assert(PAGE == 64 && HEAD_SLOTS % 8 == 0);

#include "hopper/indexer/spans.h"

struct Params {
  TensorMap query, keys;
  Problem problem;
  Division division;
};

struct Shared {
  T heads[QUERY_STAGES][BOXES][COLUMNS * BOX_WIDTH];
  T keys[STAGES][GROUPS][BOXES][64 * BOX_WIDTH];
  float scales[STAGES][STAGE_KEYS];
  Ring<QUERY_STAGES> head_ring;
  Ring<STAGES> key_ring;
};

FK_FUNCTION void load_heads(const Params& p, Shared& shared, const Span& span, int stage) {
  Barrier& full = shared.head_ring.full[stage];
  full.arrive_expecting(sizeof(shared.heads[0]));
  FK_NO_UNROLL
  for (int i = 0; i < QUERIES * BOXES; ++i) {
    const int query = i / BOXES, box = i % BOXES;
    load_box(shared.heads[stage][box] + query * HEAD_SLOTS * BOX_WIDTH, p.query,
             {box * BOX_WIDTH, 0, span.query + query, span.batch, 0}, full);
  }
}

// A group that is past the span's end gets the last keys again, and stores nothing.
FK_FUNCTION void load_keys(const Params& p, Shared& shared, const Span& span, int first_key,
                           int stage, int lane) {
  Barrier& full = shared.key_ring.full[stage];
  int homes[GROUPS], rows[GROUPS];
  FK_UNROLL
  for (int group = 0; group < GROUPS; ++group) {
    const int key = smaller(first_key + 64 * group, span.end - 1);
    homes[group] = p.problem.home(span.batch, key), rows[group] = PAGED ? 0 : key;
  }
  FK_UNROLL
  for (int i = 0; i < 2 * GROUPS; ++i) {
    if (homes[i / 2] < 0) stop(), homes[i / 2] = 0;
    const int row = rows[i / 2] + i % 2 * 32 + lane;
    if (SCALED && (PAGED || row < span.end))
      copy_word(shared.scales[stage] + 32 * i + lane, p.problem.scales.at(homes[i / 2], row));
  }
  if (SCALED) count_words_at(full);
  warp_barrier();  // The phase must not end before every lane's words are counted.
  if (!is_leader()) return;
  full.arrive_expecting(sizeof(shared.keys[0]));
  FK_UNROLL
  for (int i = 0; i < GROUPS * BOXES; ++i) {
    const int group = i / BOXES, box = i % BOXES;
    load_box(shared.keys[stage][group][box], p.keys,
             {box * BOX_WIDTH, rows[group], homes[group], 0, 0}, full);
  }
}

FK_FUNCTION void produce(const Params& p, Shared& shared, int lane) {
  Cursor<QUERY_STAGES> heads;
  Cursor<STAGES> keys;
  each_span(p.problem, p.division, [&](const Span& span) {
    shared.head_ring.await_empty(heads);
    warp_barrier();  // Or the ring could come round again before a slow lane has seen this lap.
    if (is_leader()) load_heads(p, shared, span, heads.stage);
    heads.advance();
    for (int key = span.start; key < span.end; key += STAGE_KEYS, keys.advance()) {
      shared.key_ring.await_empty(keys);
      load_keys(p, shared, span, key, keys.stage, lane);
    }
  });
}

FK_FUNCTION void clean(const Problem& problem, int warp, int lane) {
  const u32 pieces = ceil_div<u32>(problem.columns, CLEANED_AT_ONCE), queries = problem.queries;
  const u32 items = problem.batches * queries * pieces;
  for (u32 item = warp * block_count() + block_index(); item < items;
       item += CLEANERS * block_count()) {
    const u32 row = item % u32(problem.batches * queries);
    const int first = item / u32(problem.batches * queries) * CLEANED_AT_ONCE;
    const int last = smaller<int>(first + CLEANED_AT_ONCE, problem.columns);
    const Range range = problem.range(row / queries, row % queries);
    float* logits = problem.logits.at(row / queries, row % queries);
    for (int j = first + lane; j < smaller(last, range.start); j += 32) logits[j] = -FK_INFINITY;
    for (int j = (first > range.end ? first : range.end) + lane; j < last; j += 32)
      logits[j] = -FK_INFINITY;
  }
}

FK_FUNCTION void find_scores(float (&scores)[COLUMNS / 2], const T* keys, const T* heads) {
  const SharedMatrix<false> a(keys), b(heads);
  wgmma_begin();
  FK_UNROLL
  for (int i = 0; i < 4 * BOXES; ++i) {
    const auto left = a + (i / 4 * 64 * 128 + i % 4 * 32);
    const auto right = b + (i / 4 * COLUMNS * 128 + i % 4 * 32);
    if constexpr (FP8) {
      multiply_fp8(scores, left, right, i > 0);
    } else {
      multiply(scores, left, right, i > 0);
    }
  }
  wgmma_commit();
}

// Neighbouring instructions have different accumulators, so none waits for the one before.
FK_FUNCTION void add_heads(float (&accumulators)[2 * PAIRS][2], const float (&scores)[COLUMNS / 2],
                           const float (&weights)[QUERIES][LANE_HEADS],
                           const KeyScale (&scales)[2]) {
  FK_UNROLL
  for (int i = 0; i < COLUMNS / 2; ++i) {
    const int query = i / 2 % QUERIES, half = i % 2, n = i / 2 / QUERIES;
    const float score = scores[query * HEAD_SLOTS / 2 + n / 2 * 4 + 2 * half + n % 2];
    accumulators[query][half] += weights[query][n] * scales[half].rectified(score);
  }
}

// Two lanes each have a part of both sums. Each ends with the whole of one: the upper with
// `second`.
template <int MASK>
FK_FUNCTION float share_out(float first, float second, int lane) {
  return (lane & MASK ? second : first) + shuffle_xor(lane & MASK ? first : second, MASK);
}

FK_FUNCTION void consume(const Params& p, Shared& shared, int warp, int lane) {
  // A lane has the scores of that key and the eighth after it, and stores one of the two.
  const int mine = 16 * warp + lane / 4, stored = mine + lane % 2 * 8;
  const Problem& problem = p.problem;
  Cursor<QUERY_STAGES> heads;
  Cursor<STAGES> keys;
  const int group = warp / 4;
  if (group == 1) pass_turn(0);
  each_span(problem, p.division, [&](const Span& span) {
    float weights[QUERIES][LANE_HEADS];
    FK_UNROLL
    for (int i = 0; i < QUERIES * LANE_HEADS; ++i) {
      const int query = smaller<int>(span.query + i / LANE_HEADS, problem.queries - 1);
      const int n = i % LANE_HEADS, head = n / 2 * 8 + lane % 4 * 2 + n % 2;
      weights[i / LANE_HEADS][n] =
          head < HEADS ? problem.weights.at(span.batch, query)[head] : 0.0f;
    }
    Range ranges[PAIRS];
    float* logits[PAIRS];
    FK_UNROLL
    for (int pair = 0; pair < PAIRS; ++pair) {
      const int query = span.query + 2 * pair + lane % 4 / 2;
      ranges[pair] = query < span.query + QUERIES ? problem.range(span.batch, query) : Range{};
      ranges[pair].end = smaller(ranges[pair].end, span.end);
      logits[pair] = problem.logits.at(span.batch, query) - ranges[pair].shift;
    }

    shared.head_ring.await_full(heads);
    FK_NO_UNROLL
    for (int key = span.start + stored; key - stored < span.end; key += STAGE_KEYS) {
      float scores[COLUMNS / 2];
      shared.key_ring.await_full(keys);
      await_turn(group);
      find_scores(scores, shared.keys[keys.stage][group][0], shared.heads[heads.stage][0]);
      pass_turn(1 - group);
      const KeyScale scales[2] = {KeyScale(SCALED ? shared.scales[keys.stage][mine] : 1.0f),
                                  KeyScale(SCALED ? shared.scales[keys.stage][mine + 8] : 1.0f)};
      wgmma_await<0>();
      pin(scores);
      warp_barrier();  // Every lane has read its scales.
      shared.key_ring.release(keys, lane);
      keys.advance();

      // Scales are seldom negative, and without their signs there are fewer registers to read.
      float accumulators[2 * PAIRS][2] = {};
      if (SCALED && !SCALE_LAST && ballot(smaller(scales[0].sign, scales[1].sign) < 0.0f)) {
        add_heads(accumulators, scores, weights, scales);
      } else {
        add_heads(accumulators, scores, weights, {KeyScale(1.0f), KeyScale(1.0f)});
      }
      FK_UNROLL
      for (int pair = 0; pair < PAIRS; ++pair) {
        const auto of = [&](int i) {
          return share_out<1>(accumulators[i][0], accumulators[i][1], lane);
        };
        const float sum = share_out<2>(of(2 * pair), of(2 * pair + 1), lane);
        const float logit = sum * (lane % 2 ? scales[1].factor : scales[0].factor);
        if (ranges[pair].has(key)) logits[pair][key] = logit;
      }
    }
    shared.head_ring.release(heads, lane);
    heads.advance();
  });
  if (group == 0) await_turn(0);
}

FK_KERNEL(indexer_logits, 32 * (CONSUMER_WARPS + 4), 1) {
  FK_LARGE_SHARED(Shared, shared);
  const int warp = uniform_warp(), lane = thread_index() % 32;
  release_successor();
  if (thread_index() == 0) {
    prefetch_map(p.query), prefetch_map(p.keys);
    shared.head_ring.initialise(CONSUMER_WARPS), shared.key_ring.initialise(CONSUMER_WARPS);
    publish_barriers();
  }
  barrier();
  wait_for_predecessors();

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<40>();
    if (warp == CONSUMER_WARPS) {
      produce(p, shared, lane);
    } else if (CLEAN) {
      clean(p.problem, warp - CONSUMER_WARPS - 1, lane);
    }
  } else {
    grow_registers<232>();
    consume(p, shared, warp, lane);
  }
}
