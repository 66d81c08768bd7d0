// The gradients of a chunk's tokens in linear attention, from what the two scans have kept.
//
// A block takes one head's chunk. Two warps share each 16 tokens: one has their queries' side, and
// one their keys'. Both first sum over the value channels, a strip at a time.
//
// The gradient of G_i is what token i reads, less what is read of it. Both come from the same
// rounded weights, so that they cancel to float32's precision where a decay is strong.
// Constants: Decay, and those of the header.
#include "ampere/channel_decays.h"

constexpr int THREADS = 64 * TOKEN_BLOCKS, STAGES = 4;
static_assert(KEY_BLOCKS <= THREADS / 32);

struct Params {
  FourAxes<const T> query, key, value, incoming;
  FourAxes<const Decay> log_decay;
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
  ByGate of_logs[2];
  ByGate of_last_log;  // Its tokens add up to the gradient of G_last, with the states' part.
  float states[16 * THREADS / 32], of_beta[2][CHUNK];
};

struct Shared {
  KeyTile queries, keys;
  Factors factors;
  ChannelDecays decays;
  union {
    Stage stages[STAGES];
    Exchange exchange;
  };
};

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
    Block states = {};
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
        for (int n = 0; n < 8; ++n) states[n] += state[n] * of[n];
      }
    }
    barrier();
    FK_UNROLL
    for (int n = 0; n < 6; n += n % 2 ? 3 : 1) {  // The numbers of a lane's first row.
      float sum = states[n] + states[n + 2];
      FK_UNROLL
      for (int lanes = 4; lanes < 32; lanes *= 2) sum += shuffle_xor(sum, lanes);
      if (lane_index() < 4) shared.exchange.states[thread_index() / 32 * 16 + column_of(n)] = sum;
    }
  }

  // By `factor(token, channel)`.
  template <class Factor>
  FK_FUNCTION void scale(ByChannels& x, const Factor& factor) const {
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n)
      x[n / 8][n % 8] *= factor(token(n % 8), n / 8 * 16 + column_of(n % 8));
  }

  FK_FUNCTION void add(ByChannels& sum, const Fragment& weights, const KeyTile& x, int c) const {
    shared.decays.add_weighted(sum, weights, x, r, c);
  }

  // Each token's product of `x` and its head. `note(token, channel, term)` gets the gate's terms.
  template <class Note>
  FK_FUNCTION ByRow dot(const ByChannels& x, const KeyTile& heads, const Note& note) const {
    ByRow sums;
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      const Fragment head = heads.get(r, k);
      FK_UNROLL
      for (int n = 0; n < 8; ++n) {
        sums[n] += x[k][n] * head[n];
        if (BY_CHANNEL) note(token(n), 16 * k + column_of(n), x[k][n] * head[n]);
      }
    }
    sums.gather();
    if (!BY_CHANNEL && lane_index() % 4 == 0)
      note(token(0), 0, sums[0]), note(token(2), 0, sums[2]);
    return sums;
  }

  static FK_FUNCTION auto into(ByGate& terms) {
    return [&terms](int token, int channel, float term) { terms.at[token][channel] = term; };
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

  // A token's decay is in the G of that token and of all later ones. Four lanes sum those.
  FK_FUNCTION void sum_by_head() const {
    const Exchange& sums = shared.exchange;
    const int token = thread_index() / 4, part = thread_index() % 4;
    float sum = 0.0f;
    for (int i = part; i < 16 * KEY_BLOCKS; i += 4) sum += sums.states[i];
    sum *= shared.factors.whole_decay();
    FK_UNROLL
    for (int turn = 0; turn < CHUNK / 4; ++turn) {
      const int i = 4 * turn + part;
      const float of_log = sums.of_logs[0].at[i][0] + sums.of_logs[1].at[i][0];
      sum += sums.of_last_log.at[i][0] + (i >= token ? of_log : 0.0f);
    }
    sum = lane_sum<4>(sum);
    if (!part && token < chunk.tokens)
      p.of_log_decay.at(chunk.batch, chunk.first + token, head, 0) = sum;
  }

  // The same, with a thread for each channel.
  FK_FUNCTION void sum_by_channel() const {
    const Exchange& sums = shared.exchange;
    const int channel = thread_index();
    if (channel >= KEY_WIDTH) return;
    float sum = sums.states[channel] * shared.decays.from_start(CHUNK - 1, channel);
    for (int i = 0; i < CHUNK; ++i) sum += sums.of_last_log.at[i][channel];
    for (int i = CHUNK - 1; i >= 0; --i) {
      sum += sums.of_logs[0].at[i][channel] + sums.of_logs[1].at[i][channel];
      if (i < chunk.tokens) p.of_log_decay.at(chunk.batch, chunk.first + i, head, channel) = sum;
    }
  }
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
    if (DELTA) shared.decays.find_products(products, shared.keys, shared.keys, r, c);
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

  scale(of_query,
        [&](int i, int d) { return factors.reading[i] * shared.decays.from_start(i, d); });
  for (int c = 0; c <= r; ++c) add(of_query, shared.exchange.scores(r, c).get(), shared.keys, c);
  const ByRow along = dot(of_query, shared.queries, into(shared.exchange.of_logs[0]));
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
  if (DELTA)
    scale(as_reader,
          [&](int i, int d) { return -factors.predicting[i] * shared.decays.from_start(i, d); });
  scale(as_writer, [&](int i, int d) { return factors.late[i] * shared.decays.to_end(i, d); });
  ByRow reading = DELTA ? dot(as_reader, shared.keys, [](int, int, float) {}) : ByRow{};
  dot(as_writer, shared.keys, into(exchange.of_last_log));
  publish(exchange.of_beta[1], [&](int n) { return of_beta[n] + reading[n]; });
  if (DELTA) scale(as_reader, [&](int i, int) { return factors.beta[i]; });
  barrier();

  for (int c = 0; DELTA && c <= r; ++c) add(as_reader, exchange.system(r, c).get(), shared.keys, c);
  for (int later = r; later < TOKEN_BLOCKS; ++later) {
    add(as_writer, exchange.scores(later, r).transposed(), shared.queries, later);
    if (DELTA) add(as_writer, exchange.system(later, r).transposed(), shared.keys, later);
  }
  reading = dot(as_reader, shared.keys, into(exchange.of_logs[1]));
  ByRow writing = dot(as_writer, shared.keys,
                      [&](int i, int d, float term) { exchange.of_logs[1].at[i][d] -= term; });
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
  shared.decays.sum_logs(p.log_decay, chunk, head);
  const Work work = {p, shared, chunk, head, thread / 32 % TOKEN_BLOCKS};
  thread < THREADS / 2 ? work.on_the_queries_side() : work.on_the_keys_side();
  barrier();

  BY_CHANNEL ? work.sum_by_channel() : work.sum_by_head();
  if (thread < chunk.tokens) {
    p.of_beta.at(chunk.batch, chunk.first + thread, head, 0) =
        shared.exchange.of_beta[0][thread] + shared.exchange.of_beta[1][thread];
  }
}
