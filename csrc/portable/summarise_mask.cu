// Lists, for each tile of queries, the tiles of keys that attention has to visit, and packs the
// mask into bits. attention/summary.h describes the result.
//
// A block takes a tile of queries, each warp some of its rows, and each lane 32 keys at a time.
// Constants: QUERY_TILE, KEY_TILE, MASK_VECTOR, BIAS_VECTOR, THREADS, UNREAD_BIAS (there is one,
// which may do anything to any score), and those of the headers.
#include "portable/attention/scores.h"
#include "portable/attention/summary.h"

constexpr int WARPS = THREADS / 32, ROWS = QUERY_TILE / WARPS, MOST_TILES = 4096;
static_assert(ROWS * WARPS == QUERY_TILE);

struct Params {
  ScoreParams scores;
  Summary summary;
  Index heads, queries, keys;
};

// What some keys contain, judged by the score that each would have if its product were 0.
enum Contents : u32 { ALTERED = 1, FINITE = 2, UNHIDDEN = 4, ANCHOR = 8 };

struct Shared {
  u32 contents[MOST_TILES];
  Votes votes;
};

FK_FUNCTION u32 contents_of(float level) {
  return (level != 0.0f) * ALTERED | (level != -FK_INFINITY) * FINITE |
         !(level <= HIDDEN) * UNHIDDEN | (level > HIDDEN / 2) * ANCHOR;
}

// The whole warp calls this, and each lane gets its 32 of the keys from `start` on.
FK_FUNCTION u32 mask_bits(const Row<const bool>& mask, int start, int keys, int lane) {
  u32 bits = 0;
  if constexpr (MASK_VECTOR == 16) {
    FK_UNROLL
    for (int i = 0; i < 32; i += 16) {
      const int key = start + 32 * lane + i;
      if (key >= keys) continue;
      const auto bytes = load<4>(reinterpret_cast<GLOBAL const u32*>(mask.data + key));
      FK_UNROLL  // The product gathers the low bits of four bytes.
      for (int w = 0; w < 4; ++w) bits |= bytes.words[w] * 0x10204080u >> 28 << (i + 4 * w);
    }
  } else {
    // Neighbouring lanes read neighbouring bytes, and each vote is one lane's word.
    constexpr int AT_ONCE = 16;
    FK_NO_UNROLL
    for (int first = 0; first < 32 && start + 32 * first < keys; first += AT_ONCE) {
      u8 kept[AT_ONCE];
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i)
        kept[i] = mask.data[smaller(start + 32 * (first + i) + lane, keys - 1) * mask.step];
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const u32 word = ballot(kept[i]);
        if (lane == first + i) bits = word;
      }
    }
  }
  return bits;
}

FK_FUNCTION u32 bias_contents(const Row<const Bias>& bias, int first_key, int keys, u32 kept) {
  float highest = -FK_INFINITY, sizes = 0.0f;  // Only the sum keeps a NaN.
  FK_UNROLL
  for (int i = 0; i < 32; i += BIAS_VECTOR) {
    if (first_key + i >= keys) continue;
    const auto levels = bias.load<BIAS_VECTOR>(first_key + i);
    FK_UNROLL
    for (int j = 0; j < BIAS_VECTOR; ++j) {
      if ((MASKED || CAUSAL) && !(kept >> (i + j) & 1)) continue;
      highest = fmaxf(highest, levels[j]), sizes += fabsf(levels[j]);
    }
  }
  return contents_of(sizes != sizes ? sizes : highest) | (sizes != 0.0f) * ALTERED;
}

// A computed bias is judged by judge_expression().
FK_FUNCTION u32 bias_contents(const RowExpression&, int, int, u32) { return 0; }

// The whole warp calls this, for the tiles from `start` on where a lane `keeps` any of its keys.
// Here neighbouring lanes take neighbouring keys, since inputs are loaded one element at a time.
template <class RowAt>
FK_FUNCTION void judge_expression(RowAt scores, bool keeps, int start, int keys, int lane,
                                  u32 (&of_row)[ROWS], SHARED Shared& shared) {
  constexpr int WORDS = KEY_TILE / 32;
  for (u32 left = ballot(keeps); left;) {
    const int first_word = lowest_bit(left) / WORDS * WORDS, first_key = start + 32 * first_word;
    left &= ~(lowest_bits(WORDS) << first_word);
    float highest = -FK_INFINITY;
    bool varies = false;
    FK_NO_UNROLL
    for (int word = 0; word < WORDS; ++word) {
      const int key = smaller(first_key + 32 * word + lane, keys - 1);
      u32 of_all_rows = ANCHOR;
      FK_UNROLL
      for (int row = 0; row < ROWS; ++row) {
        const auto row_scores = scores(row);
        const float level = row_scores.level(key);
        highest = maximum(highest, level);
        of_all_rows &= of_row[row] |= contents_of(level) & ANCHOR;
        varies |= !row_scores.bias.agree(key, first_key);
      }
      // The tile is then visited, and no other key can change what is known.
      if (INPUTS_BY_SCORE == 0 && ballot(of_all_rows && highest > HIDDEN)) break;
    }
    const u32 of_lane = contents_of(highest);
    const u32 contents = (ballot(varies) ? ALTERED : 0u) |
                         (ballot(of_lane & FINITE) ? FINITE : 0u) |
                         (ballot(of_lane & UNHIDDEN) ? UNHIDDEN : 0u);
    if (lane == 0) atomic_or(&shared.contents[first_key / KEY_TILE], contents);
  }
}

FK_KERNEL(summarise_mask, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), warp = thread / 32, lane = thread % 32, keys = p.keys;
  const int query_tiles = ceil_div<int>(p.queries, QUERY_TILE),
            key_tiles = ceil_div(keys, KEY_TILE);
  const int query_tile = block_index() % query_tiles;
  const int head = block_index() / query_tiles % p.heads,
            batch = block_index() / query_tiles / p.heads;
  for (int tile = thread; tile < key_tiles; tile += THREADS) shared.contents[tile] = 0;
  release_successor();
  wait_for_predecessors();
  barrier();

  u32 of_row[ROWS] = {};
  for (int start = 0; start < keys; start += 32 * 32) {
    const int first_key = start + 32 * lane;
    const auto query = [&](int row) { return query_tile * QUERY_TILE + row * WARPS + warp; };
    const auto scores = [&](int row) {
      return RowScores(p.scores, batch, head, smaller<int>(query(row), p.queries - 1));
    };
    const u32 present = lowest_bits(keys - first_key);
    u32 bits[ROWS], of_tile = UNREAD_BIAS || ~present ? ALTERED : 0;
    FK_UNROLL
    for (int row = 0; row < ROWS; ++row)
      bits[row] = MASKED ? mask_bits(scores(row).mask, start, keys, lane) & present : present;
    const auto kept_of = [&](int row) {
      return bits[row] & (CAUSAL ? lowest_bits(scores(row).query + 1 - first_key) : ~0u);
    };
    if constexpr (COMPUTED) {
      u32 kept = 0;
      FK_UNROLL
      for (int row = 0; row < ROWS; ++row) kept |= kept_of(row);
      judge_expression(scores, kept != 0, start, keys, lane, of_row, shared);
    }
    if (first_key >= key_tiles * KEY_TILE) continue;
    FK_UNROLL
    for (int row = 0; row < ROWS; ++row) {
      if (MASKED && query(row) < (p.summary.bits.token_stride ? p.queries : 1)) {
        p.summary.bits.at(batch, head, query(row)).data[first_key / 32] = bits[row];
      }
      const u32 kept = kept_of(row);
      u32 contents = kept != present ? ALTERED | contents_of(p.scores.masked_score) : 0;
      if (kept)
        contents |=
            BIASED ? bias_contents(scores(row).bias, first_key, keys, kept) : contents_of(0.0f);
      of_row[row] |= contents, of_tile |= contents;
    }
    atomic_or(&shared.contents[first_key / KEY_TILE], of_tile);
  }

  // A row with no anchor comes out as the average of its hidden keys, so it needs them.
  bool adrift = UNREAD_BIAS;
  FK_UNROLL
  for (int row = 0; row < ROWS; ++row) adrift |= !ballot(of_row[row] & ANCHOR);
  const u32 wanted = barrier_any(adrift, shared.votes) ? FINITE : UNHIDDEN;
  if (warp > 0) return;

  GLOBAL u32* list = p.summary.lists.at(batch, head, query_tile).data;
  int count = 0;
  for (int tile = lane; tile - lane < key_tiles; tile += 32) {
    const u32 contents = tile < key_tiles ? shared.contents[tile] : 0,
              listed = ballot(contents & wanted);
    if (contents & wanted)
      list[1 + count + count_bits(listed & lowest_bits(lane))] =
          Visit::of(tile, contents & ALTERED).word;
    count += count_bits(listed);
  }
  if (lane > 0) return;
  if (count == 0) list[++count] = Visit::of(0, true).word;
  list[0] = count;
  if (block_index() == 0) *p.summary.counter = 0;
}
