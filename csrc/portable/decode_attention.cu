// softmax(scores(q k^T)) v for few queries and many keys.
//
// A block takes up to ROWS query rows that share a key head: in grouped-query attention, the GROUP
// heads of each query. The keys are dealt out in tiles of 16, in turn, to the warps of `splits`
// blocks, so the work is even wherever the visible keys lie. Tiles that the mask hides are not
// read. The warps' results are merged within the block, then within its cluster; if there are
// several clusters, the last to finish merges those PARTS. Without clusters, merge_attention.cu
// does.
//
// Constants: T, KEY_WIDTH, VALUE_WIDTH, GROUP, ROWS, MASK_STEP (so many rows in turn have one
// mask), PARTS, WARPS, CLUSTER, RESIDENT_BLOCKS, VECTOR, TENSOR_CORES, FK_KEYS (the header that
// finds the keys and values), and those of the headers.
#include "portable/attention/cores.h"
#include "portable/attention/partial.h"
#include "portable/attention/scores.h"

constexpr int THREADS = 32 * WARPS;
constexpr int ELEMENTS = ROWS * VALUE_WIDTH;
constexpr int SHARE = (ELEMENTS + CLUSTER - 1) / CLUSTER;  // The elements that one block finishes.
static_assert(ROWS <= 8);

struct Params {
  Heads<const T> query;
  KeysAndValues source;
  ScoreParams scores;
  Output output;
  GLOBAL Partial* partials;  // [batch, head, query, channel, cluster], or null with one cluster.
  GLOBAL u32* counters;      // Of the clusters that have stored a share, if there are PARTS.
  Index key_heads, queries, keys, splits;
};

struct Shared {
  alignas(16) float weighted[WARPS][ROWS][64 * VALUE_CHUNKS + 4];  // Padded against bank conflicts.
  float peak[WARPS][ROWS], total[WARPS][ROWS];
  struct alignas(16) Letter {
    float peak, total, weighted;
  } inbox[CLUSTER][CLUSTER > 1 ? SHARE : 1];
  Mailbox mailbox;
  Votes votes;
};

// The block's part of the problem.
struct Work {
  const Params& p;
  int split, first_row, key_head, batch;

  FK_FUNCTION Work(const Params& p, u32 block) : p(p) {
    const u32 chunks = ceil_div<u32>(GROUP * p.queries, ROWS);
    split = block % u32(p.splits), block /= u32(p.splits);
    first_row = block % chunks * ROWS, block /= chunks;
    key_head = block % u32(p.key_heads), batch = block / u32(p.key_heads);
  }

  // Spare rows repeat the last one; their results are never stored.
  FK_FUNCTION int rows() const { return smaller<int>(ROWS, GROUP * p.queries - first_row); }
  FK_FUNCTION int query(int row) const { return (first_row + smaller(row, rows() - 1)) / GROUP; }
  FK_FUNCTION int head(int row) const {
    return key_head * GROUP + (first_row + smaller(row, rows() - 1)) % GROUP;
  }
  FK_FUNCTION RowScores scores(int row) const { return {p.scores, batch, head(row), query(row)}; }
  FK_FUNCTION Sequence sequence() const { return {p.source, p.keys, p.queries, batch, key_head}; }

  // Keys at or below this level can be skipped. In a row with nothing visible, those with a finite
  // level are what is averaged.
  FK_FUNCTION float skip_level(int thread, SHARED Votes& votes) const {
    if (!BIASED && p.scores.masked_score == -FK_INFINITY) return -FK_INFINITY;
    for (int row = 0; row < ROWS; row += MASK_STEP) {
      const RowScores row_scores = scores(row);
      bool visible = false;
      for (int key = thread; key < p.keys; key += THREADS)
        visible |= row_scores.level(key) > HIDDEN / 2;
      if (!barrier_any(visible, votes)) return -FK_INFINITY;
    }
    return HIDDEN;
  }

  FK_FUNCTION bool needs_tile(const Sequence& sequence, Index first_key, float skip_level) const {
    if (!sequence.may_show_tile(first_key)) return false;
    if (!MASKED && !BIASED && !CAUSAL) return true;
    bool needed = false;
    for (int row = 0; row < ROWS; row += MASK_STEP) {
      const RowScores row_scores = scores(row);
      FK_UNROLL
      for (int i = 0; i < TILE; ++i) {
        needed |= !(row_scores.level(smaller(first_key + i, p.keys - 1)) <= skip_level);
      }
    }
    return needed;
  }

  FK_FUNCTION void store(int element, const Partial& result) const {
    const int row = element / VALUE_WIDTH, channel = element % VALUE_WIDTH;
    if (row >= rows()) return;
    if (!p.partials) return p.output.store(batch, head(row), query(row), channel, result);
    GLOBAL Partial& stored = parts(row, channel)[split / CLUSTER];
    stored.peak = result.peak, stored.total = result.total, stored.weighted = result.weighted;
  }

  FK_FUNCTION void merge_parts(int element) const {
    const int row = element / VALUE_WIDTH, channel = element % VALUE_WIDTH;
    if (row >= rows()) return;
    GLOBAL const Partial* stored = parts(row, channel);
    const Partial all = merge(PARTS, [&](int i) { return partial_at(stored + i); });
    p.output.store(batch, head(row), query(row), channel, all);
  }

  FK_FUNCTION GLOBAL Partial* parts(int row, int channel) const {
    const Index place = (batch * p.key_heads * GROUP + head(row)) * p.queries + query(row);
    return p.partials + (place * VALUE_WIDTH + channel) * (p.splits / CLUSTER);
  }
};

// A lane's part of one row's softmax, kept up to date as tiles come in.
struct Running {
  float peak = -FK_INFINITY, total = 0.0f;
  Accumulators weighted = {};

  FK_FUNCTION void add_tile(Core& core, const Work& work, const Sequence& sequence, int first_key,
                            int lane) {
    const int keys = sequence.length;
    const RowScores row = work.scores(lane / 4);
    const auto key = [&](int i) { return first_key + key_in_tile(lane % 4, i); };
    RowScores::Entry entries[4];
    FK_UNROLL
    for (int i = 0; i < 4; ++i) entries[i] = row.load(smaller(key(i), keys - 1));
    const auto values = sequence.values(first_key);
    const auto tile = sequence.keys(first_key);
    float scores[4] = {};
    core.score(scores, tile, values);

    float highest = peak;
    FK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool shown = sequence.shows(tile, row.query, key(i));
      scores[i] = shown ? row.finish(scores[i] * sequence.key_scale(), entries[i]) : -FK_INFINITY;
      highest = fmaxf(highest, scores[i]);
    }
    highest = fmaxf(highest, shuffle_xor(highest, 1));
    highest = fmaxf(highest, shuffle_xor(highest, 2));
    const float rescale = fast_exp(peak - shift_for(highest));
    peak = highest;
    total *= rescale;
    FK_UNROLL
    for (int i = 0; i < 4; ++i) total += scores[i] = fast_exp(scores[i] - shift_for(peak));
    FK_UNROLL
    for (int n = 0; n < 16 * VALUE_CHUNKS; ++n) weighted[n / 16][n % 16] *= rescale;
    core.accumulate(weighted, scores, values);
  }

  FK_FUNCTION void publish(SHARED Shared& shared, int warp, int lane) const {
    const int row = lane / 4;
    const float row_total = lane_sum<4>(total);
    if (row >= ROWS) return;
    if (lane % 4 == 0) shared.peak[warp][row] = peak, shared.total[warp][row] = row_total;
    FK_UNROLL
    for (int n = 0; n < 16 * VALUE_CHUNKS; n += 4) {
      store(&shared.weighted[warp][row][n / 16 * 64 + lane % 4 * 16 + n % 16],
            Pack<float, 4>::of(&weighted[n / 16][n % 16]));
    }
  }
};

FK_KERNEL(decode_attention, THREADS, RESIDENT_BLOCKS) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), warp = thread / 32, lane = thread % 32;
  const Work work(p, block_index());
  const Sequence sequence = work.sequence();
  const auto first_key = [&](Index turn) {
    return ((turn * WARPS + warp) * p.splits + work.split) * TILE;
  };
  release_successor();
  const int rank = work.split % CLUSTER,
            share = smaller(SHARE, ELEMENTS - smaller(rank * SHARE, ELEMENTS));
  if constexpr (CLUSTER > 1) {
    if (thread == 0) shared.mailbox.open(CLUSTER * share * sizeof(Shared::Letter));
    cluster_announce();
  }

  // While earlier kernels run: read the mask, a tile to each lane, and prefetch what it shows.
  const float skip_level = work.skip_level(thread, shared.votes);
  u32 needed = ballot(work.needs_tile(sequence, first_key(lane), skip_level));
  if constexpr (VECTOR > 1) {
    u32 left = needed;
    for (int n = 0; n < EARLY_TILES && left; ++n, left &= left - 1)
      sequence.prefetch_tile(first_key(lowest_bit(left)), lane);
  }

  if constexpr (CLUSTER > 1) cluster_await_peers();

  wait_for_predecessors();
  Core core(lane, p.query.at(work.batch, work.head(lane / 4), work.query(lane / 4)));
  Running running;
  for (Index turn = 0;;) {
    for (; needed; needed &= needed - 1) {
      if (const u32 later = needed & (needed - 1); PREFETCHES_NEXT && VECTOR > 1 && later)
        sequence.prefetch_tile(first_key(turn + lowest_bit(later)), lane);
      running.add_tile(core, work, sequence, first_key(turn + lowest_bit(needed)), lane);
    }
    if (first_key(turn += 32) >= sequence.length) break;
    needed = ballot(work.needs_tile(sequence, first_key(turn + lane), skip_level));
  }

  // Merge the warps, and send each element to the block of the cluster that finishes it.
  running.publish(shared, warp, lane);
  barrier();
  for (int element = thread; element < ELEMENTS; element += THREADS) {
    const int row = element / VALUE_WIDTH, channel = element % VALUE_WIDTH;
    Partial of_block = merge(WARPS, [&](int w) {
      return Partial{shared.peak[w][row], shared.total[w][row], shared.weighted[w][row][channel]};
    });
    of_block.weighted *= sequence.value_scale();
    if constexpr (CLUSTER > 1) {
      shared.mailbox.send(&shared.inbox[rank][element % SHARE], element / SHARE, of_block.peak,
                          of_block.total, of_block.weighted);
    } else {
      work.store(element, of_block);
    }
  }
  if constexpr (CLUSTER > 1) {
    for (int i = thread; i < share; i += THREADS) {
      shared.mailbox.await_all();
      work.store(rank * SHARE + i,
                 merge(CLUSTER, [&](int peer) { return partial_at(&shared.inbox[peer][i]); }));
    }
  }
  if constexpr (PARTS > 1) {
    const u32 unit = block_index() / u32(p.splits);
    if (!is_last_block(p.counters + unit * CLUSTER + rank, PARTS)) return;
    for (int i = thread; i < share; i += THREADS) work.merge_parts(rank * SHARE + i);
  }
}
