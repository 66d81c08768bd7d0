// The part of chunked linear attention that needs no state: each token's factors, P, and the
// inverse of I + A. A block takes one head's chunk, and a warp 16 of its tokens.
// Constants: Decay, Beta, and those of the header.
#include "ampere/channel_decays.h"

constexpr int THREADS = 32 * TOKEN_BLOCKS;

struct Params {
  FourAxes<const T> query, key;
  FourAxes<const Decay> log_decay;
  FourAxes<const Beta> beta;
  Prepared* prepared;  // [slot, head]
  Decayed* decayed;    // The same, if the gate is BY_CHANNEL.
  Sequences sequences;
  Index heads;
  Real scale, eps;
};

struct Shared {
  KeyTile queries, keys;
  Prepared prepared;
  ChannelDecays decays;
  Triangle system;
  float diagonal[TOKEN_BLOCKS][16][16];  // A's blocks there, not rounded.
};

// One warp calls this. Tokens past the end neither decay the state nor write to it.
FK_FUNCTION void sum_logs(Factors& factors, const Params& p, const Chunk& chunk, int head) {
  const int lane = lane_index();
  float logs[2] = {}, beta[2] = {};
  FK_UNROLL
  for (int i = 0; i < 2; ++i) {
    if (2 * lane + i >= chunk.tokens) continue;
    const Index token = chunk.first + 2 * lane + i;
    const float given = BY_CHANNEL ? 0.0f : to_float(p.log_decay.at(chunk.batch, token, head, 0));
    logs[i] = given < LOWEST_LOG ? LOWEST_LOG : given;
    beta[i] = to_float(p.beta.at(chunk.batch, token, head, 0));
  }
  float sum = logs[0] + logs[1];
  FK_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = shuffle(sum, (lane - distance) & 31);
    if (lane >= distance) sum += earlier;
  }
  const float before = shuffle(sum, (lane - 1) & 31);
  factors.logs[2 * lane] = (lane ? before : 0.0f) + logs[0], factors.logs[2 * lane + 1] = sum;
  factors.beta[2 * lane] = beta[0], factors.beta[2 * lane + 1] = beta[1];
}

// The squared lengths lie on the diagonals of these products of a warp's own tokens.
FK_FUNCTION void find_factors(Factors& factors, const Params& p, const Shared& shared, int warp) {
  Block of_queries = {}, of_keys = {};
  FK_UNROLL
  for (int k = 0; NORMALISES && k < KEY_BLOCKS; ++k) {
    const Fragment queries = shared.queries.get(warp, k), keys = shared.keys.get(warp, k);
    multiply(of_queries, queries, queries), multiply(of_keys, keys, keys);
  }
  FK_UNROLL
  for (int n = 0; n < 8; ++n) {
    if (row_of(n) != column_of(n)) continue;
    const int i = 16 * warp + row_of(n);
    const float query = NORMALISES ? inverse_root(of_queries[n] + p.eps) : 1.0f;
    const float key = NORMALISES ? inverse_root(of_keys[n] + p.eps) : 1.0f;
    const float from_start = fast_exp(factors.logs[i]);
    factors.query[i] = query, factors.key[i] = key;
    factors.reading[i] = query * p.scale * from_start, factors.predicting[i] = key * from_start;
    factors.late[i] = key * factors.decay(i, CHUNK - 1);
  }
}

// Block `c` of the warp's rows of P and A.
FK_FUNCTION void find_scores(Shared& shared, float scale, int warp, int c) {
  const Factors& factors = shared.prepared.factors;
  Block scores = {}, system = {};
  shared.decays.find_products(scores, shared.queries, shared.keys, warp, c);
  if (DELTA) shared.decays.find_products(system, shared.keys, shared.keys, warp, c);
  FK_UNROLL
  for (int n = 0; n < 8; ++n) {
    const int i = 16 * warp + row_of(n), j = 16 * c + column_of(n);
    const float between = factors.decay(j, i) * factors.key[j];
    scores[n] = j <= i ? scores[n] * between * factors.query[i] * scale : 0.0f;
    system[n] = j < i ? system[n] * between * factors.key[i] * factors.beta[i] : 0.0f;
    if (DELTA && c == warp) shared.diagonal[warp][row_of(n)][column_of(n)] = system[n];
  }
  shared.prepared.triangles[0](warp, c).put(Fragment::of(scores));
  if (DELTA) shared.system(warp, c).put(Fragment::of(system));
}

FK_FUNCTION void store_decayed(Decayed& to, const Shared& shared, int r) {
  const ChannelDecays& decays = shared.decays;
  FK_UNROLL
  for (int k = 0; k < KEY_BLOCKS; ++k) {
    const Fragment queries = shared.queries.get(r, k), keys = shared.keys.get(r, k);
    const auto early = [&](int n) {
      return decays.from_start(16 * r + row_of(n), 16 * k + column_of(n));
    };
    const auto late = [&](int n) {
      return decays.to_end(16 * r + row_of(n), 16 * k + column_of(n));
    };
    to.queries.put(r, k, fragment_of([&](int n) { return queries[n] * early(n); }));
    to.keys.put(r, k, fragment_of([&](int n) { return keys[n] * early(n); }));
    to.late_keys.put(r, k, fragment_of([&](int n) { return keys[n] * late(n); }));
  }
  if (const int channel = thread_index(); channel < GATE_CHANNELS)
    to.whole_decays[channel] = expf(decays.logs.at[CHUNK - 1][channel]);
}

// By substitution, a column to a lane.
FK_FUNCTION void invert_diagonal(StoredBlock& transposed, const float (&system)[16][16]) {
  const int column = lane_index() % 16;
  float x[16];
  FK_UNROLL
  for (int i = 0; i < 16; ++i) {
    x[i] = i == column;
    FK_UNROLL
    for (int j = 0; j < i; ++j) x[i] -= system[i][j] * x[j];
  }
  const bool half = lane_index() / 16;
  transposed.halves[half][column] = half ? Fragment::of(x + 8) : Fragment::of(x);
}

// With T the inverse, T_rc = -T_rr (the sum of A_rm T_mc over c <= m < r).
FK_FUNCTION void invert_column(Triangle& inverse, const Triangle& system, int c) {
  for (int r = c + 1; r < TOKEN_BLOCKS; ++r) {
    Block sum = {}, block = {};
    for (int m = c; m < r; ++m) multiply(sum, inverse(m, c).get(), system(r, m).get());
    multiply(block, fragment_of([&](int n) { return -sum[n]; }), inverse(r, r).transposed());
    inverse(r, c).put(Fragment::of(block));
    warp_barrier();
  }
}

FK_KERNEL(prepare_chunks, THREADS, BY_CHANNEL ? 2 : 4) {
  FK_LARGE_SHARED(Shared, shared);
  const int warp = thread_index() / 32, head = block_index() % u32(p.heads);
  release_successor();
  wait_for_predecessors();
  const Chunk chunk = Chunk::in_slot(p.sequences, block_index() / u32(p.heads));
  if (chunk.tokens <= 0) return;
  chunk.fetch<THREADS>(shared.queries, p.query, head / GROUP, KEY_WIDTH);
  chunk.fetch<THREADS>(shared.keys, p.key, head / GROUP, KEY_WIDTH);
  commit_copies();
  if (warp == 0) sum_logs(shared.prepared.factors, p, chunk, head);
  shared.decays.sum_logs(p.log_decay, chunk, head);
  await_copies<0>();
  barrier();
  find_factors(shared.prepared.factors, p, shared, warp);
  barrier();
  if constexpr (BY_CHANNEL) store_decayed(p.decayed[block_index()], shared, warp);
  for (int c = 0; c <= warp; ++c) find_scores(shared, p.scale, warp, c);
  if constexpr (DELTA) {
    Triangle& inverse = shared.prepared.triangles[DELTA];
    warp_barrier();
    invert_diagonal(inverse(warp, warp), shared.diagonal[warp]);
    barrier();
    invert_column(inverse, shared.system, warp);
  }
  barrier();
  for (u32 i = thread_index(); i < sizeof(Prepared) / 16; i += THREADS) {
    reinterpret_cast<Fragment*>(p.prepared + block_index())[i] =
        reinterpret_cast<const Fragment*>(&shared.prepared)[i];
  }
}
