// The gradients of a chunk's tokens in linear attention, from what the two scans have kept.
//
// A block takes one head's chunk. Two warps share each 16 tokens: one has their queries' side, and
// one their keys'. Both first sum over the value channels, a strip at a time.
//
// The gradient of G_i is what token i reads, less what is read of it. Both come from the same
// rounded weights, so that they cancel to float32's precision where a decay is strong.
// Constants: those of the header.
#include "ampere/chunks.h"

constexpr int THREADS = 64 * TOKEN_BLOCKS, STAGES = 4;
static_assert(KEY_BLOCKS <= THREADS / 32);

struct Params {
  FourAxes<const T> query, key, value, incoming;
  const Prepared* prepared;
  const Kept *forward, *backward;
  FourAxes<T> of_query, of_key, of_value;
  FourAxes<float> of_log_decay, of_beta;
  Sequences sequences;
  Index heads;
  Real scale;
};

struct Stage {
  Tile<CHUNK, 16> values, incoming;
  Kept forward, backward;
};

// What the two sides hand each other.
struct Exchange {
  Triangle scores, system;  // The gradients of Q K^T and K K^T.
  float of_logs[2][CHUNK], of_beta[2][CHUNK];
  float of_last_log[CHUNK], states[THREADS / 32];  // Both add up to the gradient of G_last.
};

struct Shared {
  KeyTile queries, keys;
  Factors factors;
  union {
    Stage stages[STAGES];
    Exchange exchange;
  };
};

using ByChannels = Block[KEY_BLOCKS];

// A number for each of a lane's two rows, of which the four lanes of a row hold parts.
struct ByRow {
  float parts[2] = {};

  FK_FUNCTION float& operator[](int n) { return parts[n / 2 % 2]; }
  FK_FUNCTION void gather() { parts[0] = lane_sum<4>(parts[0]), parts[1] = lane_sum<4>(parts[1]); }
};

// The block's part of the problem, and the warp's block of tokens.
struct Work {
  const Params& p;
  Shared& shared;
  const Chunk chunk;
  const int head, r;

  FK_FUNCTION int token(int n) const { return 16 * r + row_of(n); }

  // Calls `use(stage, strip)` in turn. Returns when all warps are done with the stages.
  template <class Use>
  FK_FUNCTION void for_each_strip(const Use& use) const {
    float states = 0.0f;
    FK_NO_UNROLL
    for (int strip = 1 - STAGES; strip < STRIPS; ++strip) {
      if (strip >= 0) await_copies<STAGES - 2>(), barrier();
      if (const int ahead = strip + STAGES - 1; ahead < STRIPS) {
        Stage& stage = shared.stages[ahead % STAGES];
        chunk.fetch<THREADS>(stage.values, p.value, head, VALUE_WIDTH, 16 * ahead);
        chunk.fetch<THREADS>(stage.incoming, p.incoming, head, VALUE_WIDTH, 16 * ahead);
        fetch<THREADS>(stage.forward, p.forward[Index(block_index()) * STRIPS + ahead]);
        fetch<THREADS>(stage.backward, p.backward[Index(block_index()) * STRIPS + ahead]);
      }
      commit_copies();
      if (strip < 0) continue;
      const Stage& stage = shared.stages[strip % STAGES];
      use(stage, strip);
      if (const int k = thread_index() / 32; k < KEY_BLOCKS) {
        const Fragment state = stage.forward.state[k].get(), of = stage.backward.state[k].get();
        FK_UNROLL
        for (int n = 0; n < 8; ++n) states += state[n] * of[n];
      }
    }
    barrier();
    states = lane_sum<32>(states) * shared.factors.whole_decay();
    if (lane_index() == 0) shared.exchange.states[thread_index() / 32] = states;
  }

  template <class Factor>
  FK_FUNCTION void scale(ByChannels& x, const Factor& factor) const {
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n) x[n / 8][n % 8] *= factor(token(n % 8));
  }

  // sum += weights (block `c` of the tile's rows)
  static FK_FUNCTION void add(ByChannels& sum, const Fragment& weights, const KeyTile& x, int c) {
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) multiply(sum[k], weights, x.transposed(c, k));
  }

  FK_FUNCTION ByRow dot(const ByChannels& x, const KeyTile& heads) const {
    ByRow sums;
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      const Fragment head = heads.get(r, k);
      FK_UNROLL
      for (int n = 0; n < 8; ++n) sums[n] += x[k][n] * head[n];
    }
    sums.gather();
    return sums;
  }

  // The norm takes out the part that lies `along` the head itself.
  FK_FUNCTION void store(const FourAxes<T>& to, ByChannels& gradient, const KeyTile& heads,
                         const float* factors, ByRow along) const {
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      const Fragment own = heads.get(r, k);
      FK_UNROLL
      for (int n = 0; NORMALISES && n < 8; ++n)
        gradient[k][n] -= along[n] * factors[token(n)] * factors[token(n)] * own[n];
      chunk.store(to, head, 16 * r, 16 * k, KEY_WIDTH, gradient[k]);
    }
  }

  template <class Number>
  FK_FUNCTION void publish(float* to, const Number& number) const {
    if (lane_index() % 4 == 0) to[token(0)] = number(0), to[token(2)] = number(2);
  }

  FK_FUNCTION void on_the_queries_side() const;
  FK_FUNCTION void on_the_keys_side() const;
};

FK_FUNCTION void Work::on_the_queries_side() const {
  const Factors& factors = shared.factors;
  ByChannels of_query = {};
  Block of_scores[TOKEN_BLOCKS] = {}, of_system[TOKEN_BLOCKS] = {};
  for_each_strip([&](const Stage& stage, int) {
    const Fragment incoming = stage.incoming.get(r, 0);
    const Fragment solved = stage.backward.tokens[r].transposed();
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k)
      multiply(of_query[k], incoming, stage.forward.state[k].transposed());
    FK_UNROLL
    for (int c = 0; c < TOKEN_BLOCKS; ++c) {
      if (c > r) continue;
      const Fragment written = stage.forward.tokens[c].transposed();
      multiply(of_scores[c], incoming, written);
      if (DELTA) multiply(of_system[c], solved, written);
    }
  });

  ByRow of_beta;
  FK_UNROLL
  for (int c = 0; c < TOKEN_BLOCKS; ++c) {
    if (c > r) continue;
    Block products = {};
    FK_UNROLL
    for (int k = 0; DELTA && k < KEY_BLOCKS; ++k)
      multiply(products, shared.keys.get(r, k), shared.keys.get(c, k));
    FK_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int i = token(n), j = 16 * c + column_of(n);
      const float between = factors.decay(j, i) * factors.key[j];
      const float without_beta = j < i ? -of_system[c][n] * between * factors.key[i] : 0.0f;
      of_scores[c][n] = j <= i ? of_scores[c][n] * between * factors.query[i] * p.scale : 0.0f;
      of_system[c][n] = without_beta * factors.beta[i];
      if (DELTA) of_beta[n] += without_beta * products[n];
    }
    shared.exchange.scores(r, c).put(Fragment::of(of_scores[c]));
    if (DELTA) shared.exchange.system(r, c).put(Fragment::of(of_system[c]));
  }
  of_beta.gather();
  publish(shared.exchange.of_beta[0], [&](int n) { return of_beta[n]; });
  barrier();

  scale(of_query, [&](int i) { return factors.reading[i]; });
  for (int c = 0; c <= r; ++c) add(of_query, shared.exchange.scores(r, c).get(), shared.keys, c);
  ByRow along = dot(of_query, shared.queries);
  publish(shared.exchange.of_logs[0], [&](int n) { return along[n]; });
  store(p.of_query, of_query, shared.queries, factors.query, along);
}

FK_FUNCTION void Work::on_the_keys_side() const {
  const Factors& factors = shared.factors;
  Exchange& exchange = shared.exchange;
  ByChannels as_reader = {}, as_writer = {};
  ByRow of_beta;
  for_each_strip([&](const Stage& stage, int strip) {
    const Fragment solved = stage.backward.tokens[r].transposed();
    const Fragment written = stage.forward.tokens[r].transposed(), values = stage.values.get(r, 0);
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      if (DELTA) multiply(as_reader[k], solved, stage.forward.state[k].transposed());
      multiply(as_writer[k], written, stage.backward.state[k].transposed());
    }
    Block of_value;
    FK_UNROLL
    for (int n = 0; n < 8; ++n)
      of_beta[n] += solved[n] * values[n], of_value[n] = solved[n] * factors.beta[token(n)];
    chunk.store(p.of_value, head, 16 * r, 16 * strip, VALUE_WIDTH, of_value);
  });

  of_beta.gather();
  if (DELTA) scale(as_reader, [&](int i) { return -factors.predicting[i]; });
  scale(as_writer, [&](int i) { return factors.late[i]; });
  ByRow reading = DELTA ? dot(as_reader, shared.keys) : ByRow{};
  ByRow writing = dot(as_writer, shared.keys);
  publish(exchange.of_beta[1], [&](int n) { return of_beta[n] + reading[n]; });
  publish(exchange.of_last_log, [&](int n) { return writing[n]; });
  if (DELTA) scale(as_reader, [&](int i) { return factors.beta[i]; });
  barrier();

  for (int c = 0; DELTA && c <= r; ++c) add(as_reader, exchange.system(r, c).get(), shared.keys, c);
  for (int later = r; later < TOKEN_BLOCKS; ++later) {
    add(as_writer, exchange.scores(later, r).transposed(), shared.queries, later);
    if (DELTA) add(as_writer, exchange.system(later, r).transposed(), shared.keys, later);
  }
  if (DELTA) reading = dot(as_reader, shared.keys);
  writing = dot(as_writer, shared.keys);
  publish(exchange.of_logs[1], [&](int n) { return reading[n] - writing[n]; });
  FK_UNROLL
  for (int n = 0; n < 8 * KEY_BLOCKS; ++n) as_writer[n / 8][n % 8] += as_reader[n / 8][n % 8];
  const ByRow along = {{reading[0] + writing[0], reading[2] + writing[2]}};
  store(p.of_key, as_writer, shared.keys, factors.key, along);
}

FK_KERNEL(chunk_gradients, THREADS, 1) {
  FK_LARGE_SHARED(Shared, shared);
  const int thread = thread_index(), head = block_index() % u32(p.heads);
  release_successor();
  wait_for_predecessors();
  const Chunk chunk = Chunk::in_slot(p.sequences, block_index() / u32(p.heads));
  if (chunk.tokens <= 0) return;
  chunk.fetch<THREADS>(shared.queries, p.query, head / GROUP, KEY_WIDTH);
  chunk.fetch<THREADS>(shared.keys, p.key, head / GROUP, KEY_WIDTH);
  fetch<THREADS>(shared.factors, p.prepared[block_index()].factors);
  const Work work = {p, shared, chunk, head, thread / 32 % TOKEN_BLOCKS};
  thread < THREADS / 2 ? work.on_the_queries_side() : work.on_the_keys_side();
  barrier();

  // A token's decay is in the G of that token and of all later ones. Four lanes sum those.
  const Exchange& sums = shared.exchange;
  const int token = thread / 4;
  float sum = sums.states[thread % 4] + sums.states[thread % 4 + 4];
  FK_UNROLL
  for (int turn = 0; turn < CHUNK / 4; ++turn) {
    const int i = 4 * turn + thread % 4;
    sum += sums.of_last_log[i] + (i >= token ? sums.of_logs[0][i] + sums.of_logs[1][i] : 0.0f);
  }
  sum = lane_sum<4>(sum);
  if (thread % 4 || token >= chunk.tokens) return;
  p.of_log_decay.at(chunk.batch, chunk.first + token, head, 0) = sum;
  p.of_beta.at(chunk.batch, chunk.first + token, head, 0) =
      sums.of_beta[0][token] + sums.of_beta[1][token];
}
