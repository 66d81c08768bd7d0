// Attention of few queries to a compressed cache, which all heads share: each token's latent is its
// value, and with its rotated part its key. merge_latents.cu finishes it.
//
// A block takes 16 rows, each one head of a query, and every `splits`-th tile of keys that they
// see. Each of its warps fetches and keeps a quarter of the channels. The warps exchange only their
// parts of the scores. Constants: LATENT_WIDTH, ROTATED_WIDTH, MASK_STEP (so many rows in turn have
// one mask), and those of the headers.
#include "ampere/blocks.h"
#include "portable/attention/partial.h"
#include "portable/attention/scores.h"

constexpr int WARPS = 4, THREADS = 32 * WARPS, KEYS = 32, KEY_BLOCKS = KEYS / 16;
constexpr int SHARE = LATENT_WIDTH / WARPS, OWN_BLOCKS = SHARE / 16;
static_assert(SHARE % 16 == 0 && ROTATED_WIDTH % 16 == 0 && ROTATED_WIDTH <= 16 * WARPS);

struct Params {
  Heads<const T> query, rotated_query, latent, rotated_key;
  ScoreParams scores;
  float* weighted;  // [batch, row, split, channel]
  float* levels;    // [batch, row, split], each a peak and a total.
  Index heads, rows, keys, splits;
};

struct Stage {
  Tile<KEYS, SHARE> latent;
  Tile<KEYS, 16> rotated;
};

struct Shared {
  Stage stages[2][WARPS];
  Pack<float, 4> scores[2][WARPS][2 * KEY_BLOCKS][32];
};

// The block's part of the problem.
struct Work {
  const Params& p;
  int first_row, split, batch;
  const int warp = thread_index() / 32;

  FK_FUNCTION Work(const Params& p, u32 block) : p(p) {
    const u32 row_blocks = ceil_div<u32>(p.rows, 16);
    first_row = block % row_blocks * 16, block /= row_blocks;
    split = block % u32(p.splits), batch = block / u32(p.splits);
  }

  // Spare rows repeat the last one; their results are never stored.
  FK_FUNCTION u32 row(int i) const { return smaller<int>(first_row + i, p.rows - 1); }
  FK_FUNCTION int head(int i) const { return row(i) % u32(p.heads); }
  FK_FUNCTION int query(int i) const { return row(i) / u32(p.heads); }
  FK_FUNCTION RowScores scores(int i) const { return {p.scores, batch, head(i), query(i)}; }
  FK_FUNCTION Index first_key(int turn) const { return (turn * p.splits + split) * KEYS; }
  FK_FUNCTION bool rotates() const { return 16 * warp < ROTATED_WIDTH; }

  FK_FUNCTION bool needs_tile(int turn) const {
    const Index first = first_key(turn);
    if (first >= p.keys || !(MASKED || BIASED || CAUSAL)) return first < p.keys;
    bool needed = false;
    for (int i = 0; i < 16; i += MASK_STEP - (first_row + i) % MASK_STEP) {
      const RowScores row_scores = scores(i);
      FK_UNROLL
      for (int key = 0; key < KEYS; ++key)
        needed |= row_scores.level(smaller(first + key, p.keys - 1)) != -FK_INFINITY;
    }
    return needed;
  }

  FK_FUNCTION void fetch(Stage& stage, int turn) const {
    const Index first = first_key(turn);
    const int left = p.keys - first;
    stage.latent.fetch<32>(p.latent.at(batch, 0, first).data + SHARE * warp, p.latent.token_stride,
                           left, SHARE);
    if (rotates())
      stage.rotated.fetch<32>(p.rotated_key.at(batch, 0, first).data + 16 * warp,
                              p.rotated_key.token_stride, left, 16);
  }

  FK_FUNCTION Fragment queries(const Heads<const T>& x, int first_channel) const {
    Fragment block;
    FK_UNROLL
    for (int n = 0; n < 8; n += 2) {
      const T* channels = x.at(batch, head(row_of(n)), query(row_of(n))).data + first_channel;
      block.words[n / 2] = load<2>(channels + column_of(n)).words[0];
    }
    return block;
  }
};

// The softmax of a lane's two rows, and the warp's channels of their results.
struct Running {
  float peak[2] = {-FK_INFINITY, -FK_INFINITY}, total[2] = {};
  Block weighted[OWN_BLOCKS] = {};

  FK_FUNCTION void add_tile(Block (&scores)[KEY_BLOCKS], const Stage& stage) {
    float highest[2] = {peak[0], peak[1]}, rescale[2];
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n)
      highest[n / 2 % 2] = fmaxf(highest[n / 2 % 2], scores[n / 8][n % 8]);
    FK_UNROLL
    for (int i = 0; i < 2; ++i) {
      highest[i] = fmaxf(highest[i], shuffle_xor(highest[i], 1));
      highest[i] = fmaxf(highest[i], shuffle_xor(highest[i], 2));
      rescale[i] = fast_exp(peak[i] - shift_for(highest[i]));
      peak[i] = highest[i], total[i] *= rescale[i];
    }
    FK_UNROLL
    for (int n = 0; n < 8 * OWN_BLOCKS; ++n) weighted[n / 8][n % 8] *= rescale[n / 2 % 2];
    FK_UNROLL
    for (int r = 0; r < KEY_BLOCKS; ++r) {
      FK_UNROLL
      for (int n = 0; n < 8; ++n)
        total[n / 2 % 2] += scores[r][n] = fast_exp(scores[r][n] - shift_for(peak[n / 2 % 2]));
      FK_UNROLL
      for (int k = 0; k < OWN_BLOCKS; ++k)
        multiply(weighted[k], Fragment::of(scores[r]), stage.latent.transposed(r, k));
    }
  }

  FK_FUNCTION void store(const Work& work) const {
    const Params& p = work.p;
    FK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float levels[] = {peak[i], lane_sum<4>(total[i])};
      const int row = work.first_row + row_of(2 * i);
      if (row >= p.rows) continue;
      const Index part = (work.batch * p.rows + row) * p.splits + work.split;
      if (work.warp == 0 && lane_index() % 4 == 0)
        ::store(p.levels + 2 * part, Pack<float, 2>::of(levels));
      float* channels = p.weighted + part * LATENT_WIDTH + SHARE * work.warp;
      FK_UNROLL
      for (int n = 2 * i; n < 8 * OWN_BLOCKS; n += 4)
        ::store(channels + n / 8 * 16 + column_of(n % 8),
                Pack<float, 2>::of(weighted[n / 8] + n % 8));
    }
  }
};

// Gives each warp the sum of all their parts.
FK_FUNCTION void add_up(Block (&scores)[KEY_BLOCKS],
                        Pack<float, 4> (&parts)[WARPS][2 * KEY_BLOCKS][32], int warp) {
  FK_UNROLL
  for (int i = 0; i < 2 * KEY_BLOCKS; ++i)
    parts[warp][i][lane_index()] = Pack<float, 4>::of(scores[i / 2] + i % 2 * 4);
  barrier();
  FK_UNROLL
  for (int i = 0; i < 2 * KEY_BLOCKS * WARPS; ++i) {
    const int quarter = i / WARPS, from = i % WARPS;
    const Pack<float, 4> part = parts[from][quarter][lane_index()];
    FK_UNROLL
    for (int n = 0; n < 4; ++n) {
      float& sum = scores[quarter / 2][quarter % 2 * 4 + n];
      sum = from ? sum + part[n] : part[n];
    }
  }
}

FK_KERNEL(latent_attention, THREADS, 2) {
  FK_LARGE_SHARED(Shared, shared);
  const Work work(p, block_index());
  const int warp = work.warp;
  release_successor();
  u32 needed = ballot(work.needs_tile(lane_index()));  // While earlier kernels run.
  wait_for_predecessors();

  int first_turn = 0;  // Of the 32 in `needed`.
  const auto fetch_next = [&](int stage) {
    while (!needed && work.first_key(first_turn + 32) < p.keys)
      needed = ballot(work.needs_tile((first_turn += 32) + lane_index()));
    const int turn = needed ? first_turn + lowest_bit(needed) : -1;
    if (needed) work.fetch(shared.stages[stage][warp], turn);
    commit_copies();
    needed &= needed - 1;
    return turn;
  };
  int turn = fetch_next(0);
  Fragment queries[OWN_BLOCKS];
  FK_UNROLL
  for (int k = 0; k < OWN_BLOCKS; ++k) queries[k] = work.queries(p.query, SHARE * warp + 16 * k);
  const Fragment rotated = work.rotates() ? work.queries(p.rotated_query, 16 * warp) : Fragment{};
  const RowScores rows[] = {work.scores(row_of(0)), work.scores(row_of(2))};

  Running running;
  for (int side = 0; turn >= 0; side ^= 1) {
    const int first_key = work.first_key(turn);
    const auto key = [&](int n) { return first_key + n / 8 * 16 + column_of(n % 8); };
    warp_barrier();  // The warp has read the other stage.
    turn = fetch_next(side ^ 1);
    RowScores::Entry entries[8 * KEY_BLOCKS];
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n)
      entries[n] = rows[n / 2 % 2].load(smaller<int>(key(n), p.keys - 1));
    await_copies<1>();
    warp_barrier();

    const Stage& stage = shared.stages[side][warp];
    Block scores[KEY_BLOCKS] = {};
    FK_UNROLL
    for (int n = 0; n < OWN_BLOCKS * KEY_BLOCKS; ++n) {
      const int k = n / KEY_BLOCKS, r = n % KEY_BLOCKS;
      multiply(scores[r], queries[k], stage.latent.get(r, k));
    }
    FK_UNROLL
    for (int r = 0; r < KEY_BLOCKS; ++r)
      if (work.rotates()) multiply(scores[r], rotated, stage.rotated.get(r, 0));
    add_up(scores, shared.scores[side], warp);
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n) {
      float& score = scores[n / 8][n % 8];
      score = key(n) < p.keys ? rows[n / 2 % 2].finish(score, entries[n]) : -FK_INFINITY;
    }
    running.add_tile(scores, stage);
  }
  running.store(work);
}
