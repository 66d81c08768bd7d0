// The serial part of chunked linear attention: carries the state through a sequence's chunks, or
// BACKWARD its gradient. If it KEEPS what chunk_gradients.cu needs, it stores no output.
//
// The state's columns are independent. Each of WARPS warps holds a strip of 16, transposed, so that
// every product's result is the next one's left operand and never leaves its registers. Four more
// warps fetch the chunks ahead, into STAGES stages. Constants: State, Out, and those of the header.
#include "ampere/chunks.h"

constexpr int COPIERS = 128, THREADS = COPIERS + 32 * WARPS;
constexpr int BLOCKS_OF_A_HEAD = ceil_div(STRIPS, WARPS);

struct Params {
  FourAxes<const T> query, key, value;  // Backward, the last is the output's gradient.
  const Prepared* prepared;
  const Decayed* decayed;
  FourAxes<const State> first_state;  // Null for zeros.
  FourAxes<float> last_state;         // May be null.
  FourAxes<Out> output;
  Kept* kept;  // [slot, head, strip]
  Sequences sequences;
  Index heads;
};

struct Stored {
  KeyTile queries, keys;
};

struct Stage : Choose<BY_CHANNEL, Decayed, Stored>::Type {
  Tile<CHUNK, 16 * WARPS> values;
  Prepared prepared;
};

FK_FUNCTION const KeyTile& late_keys(const Stored& chunk) { return chunk.keys; }
FK_FUNCTION const KeyTile& late_keys(const Decayed& chunk) { return chunk.late_keys; }
FK_FUNCTION float channel_decay(const Stored&, int) { return 1.0f; }
FK_FUNCTION float channel_decay(const Decayed& chunk, int row) { return chunk.whole_decays[row]; }

FK_FUNCTION void fetch_heads(Stored& to, const Params& p, const Chunk& chunk, int head) {
  if (BACKWARD || !KEEPS) chunk.fetch<COPIERS>(to.queries, p.query, head / GROUP, KEY_WIDTH);
  chunk.fetch<COPIERS>(to.keys, p.key, head / GROUP, KEY_WIDTH);
}

FK_FUNCTION void fetch_heads(Decayed& to, const Params& p, const Chunk& chunk, int head) {
  fetch<COPIERS>(to, p.decayed[chunk.slot * p.heads + head]);
}

struct Shared {
  Stage stages[STAGES];
};

// A strip's channels by a chunk's tokens.
using ByTokens = Block[TOKEN_BLOCKS];

FK_FUNCTION int token_of(int block, int n) { return 16 * block + column_of(n); }

struct Strip {
  Block state[KEY_BLOCKS] = {};

  // Calls `visit(number, row, column)` for each that the state has.
  template <class Visit>
  FK_FUNCTION void for_each(int strip, const Visit& visit) {
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n) {
      const int row = n / 8 * 16 + column_of(n % 8), column = 16 * strip + row_of(n % 8);
      if (row < KEY_WIDTH && column < VALUE_WIDTH) visit(state[n / 8][n % 8], row, column);
    }
  }

  FK_FUNCTION void decay(const Stage& chunk) {
    const float of_head = chunk.prepared.factors.whole_decay();
    FK_UNROLL
    for (int n = 0; n < 8 * KEY_BLOCKS; ++n)
      state[n / 8][n % 8] *=
          BY_CHANNEL ? channel_decay(chunk, n / 8 * 16 + column_of(n % 8)) : of_head;
  }

  // Adds an outer product for each token. `weight(block, n)` is its factor along the strip.
  template <class Weights>
  FK_FUNCTION void add(const KeyTile& keys, const Weights& weight) {
    FK_UNROLL
    for (int r = 0; r < TOKEN_BLOCKS; ++r) {
      const Fragment weights = fragment_of([&](int n) { return weight(r, n); });
      FK_UNROLL
      for (int k = 0; k < KEY_BLOCKS; ++k) multiply(state[k], weights, keys.transposed(r, k));
    }
  }

  // Gives the output, whose blocks have tokens as their rows.
  FK_FUNCTION void advance(const Stage& chunk, int warp, ByTokens& output, Kept* kept) {
    const Factors& factors = chunk.prepared.factors;
    ByTokens predicted = {}, written = {};
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      const Fragment rounded = Fragment::of(state[k]);
      if (KEEPS) kept->state[k].put(rounded);
      FK_UNROLL
      for (int r = 0; r < TOKEN_BLOCKS; ++r) {
        if (DELTA) multiply(predicted[r], rounded, chunk.keys.get(r, k));
        if (!KEEPS) multiply(output[r], chunk.queries.get(r, k), rounded);
      }
    }
    FK_UNROLL
    for (int c = 0; c < TOKEN_BLOCKS; ++c) {
      const Fragment values = chunk.values.transposed(c, warp);
      Block surprise;
      FK_UNROLL
      for (int n = 0; n < 8; ++n) {
        const float known = DELTA ? factors.predicting[token_of(c, n)] * predicted[c][n] : 0.0f;
        surprise[n] = factors.beta[token_of(c, n)] * (values[n] - known);
        if (!DELTA) written[c][n] = surprise[n];
        output[c][n] *= factors.reading[16 * c + row_of(n)];
      }
      FK_UNROLL
      for (int r = c; DELTA && r < TOKEN_BLOCKS; ++r)
        multiply(written[r], Fragment::of(surprise), chunk.prepared.inverse()(r, c).transposed());
    }
    FK_UNROLL
    for (int c = 0; c < TOKEN_BLOCKS; ++c) {
      const Fragment rounded = Fragment::of(written[c]);
      if (KEEPS) kept->tokens[c].put(rounded);
      FK_UNROLL
      for (int r = c; !KEEPS && r < TOKEN_BLOCKS; ++r)
        multiply(output[r], chunk.prepared.scores()(r, c).get(), rounded);
    }
    decay(chunk);
    add(late_keys(chunk),
        [&](int r, int n) { return written[r][n] * factors.late[token_of(r, n)]; });
  }

  // `state` is the gradient of the state after the chunk, and becomes that of the one before it.
  FK_FUNCTION void retreat(const Stage& chunk, int warp, Kept& kept) {
    const Factors& factors = chunk.prepared.factors;
    ByTokens of_written = {}, solved = {};
    FK_UNROLL
    for (int k = 0; k < KEY_BLOCKS; ++k) {
      const Fragment rounded = Fragment::of(state[k]);
      kept.state[k].put(rounded);
      FK_UNROLL
      for (int r = 0; r < TOKEN_BLOCKS; ++r)
        multiply(of_written[r], rounded, late_keys(chunk).get(r, k));
    }
    Fragment incoming[TOKEN_BLOCKS];
    FK_UNROLL
    for (int r = 0; r < TOKEN_BLOCKS; ++r) {
      incoming[r] = chunk.values.transposed(r, warp);
      FK_UNROLL
      for (int n = 0; n < 8; ++n) of_written[r][n] *= factors.late[token_of(r, n)];
      FK_UNROLL
      for (int c = 0; c <= r; ++c)
        multiply(of_written[c], incoming[r], chunk.prepared.scores()(r, c).transposed());
    }
    FK_UNROLL
    for (int r = 0; DELTA && r < TOKEN_BLOCKS; ++r) {
      FK_UNROLL
      for (int c = 0; c <= r; ++c)
        multiply(solved[c], Fragment::of(of_written[r]), chunk.prepared.inverse()(r, c).get());
    }
    decay(chunk);
    add(chunk.queries,
        [&](int r, int n) { return incoming[r][n] * factors.reading[token_of(r, n)]; });
    FK_UNROLL
    for (int r = 0; r < TOKEN_BLOCKS; ++r)
      kept.tokens[r].put(Fragment::of(DELTA ? solved[r] : of_written[r]));
    if constexpr (DELTA) {
      add(chunk.keys, [&](int r, int n) {
        return -solved[r][n] * factors.beta[token_of(r, n)] * factors.predicting[token_of(r, n)];
      });
    }
  }
};

FK_KERNEL(scan_chunks, THREADS, 1) {
  FK_LARGE_SHARED(Shared, shared);
  const bool copies = thread_index() < COPIERS;
  const u32 of_batch = block_index() / BLOCKS_OF_A_HEAD;
  const int head = of_batch % u32(p.heads), sequence = of_batch / u32(p.heads);
  const int first_strip = block_index() % BLOCKS_OF_A_HEAD * WARPS;
  const int warp = (thread_index() - COPIERS) / 32, strip = first_strip + warp;
  const bool computes = !copies && strip < STRIPS;
  release_successor();
  wait_for_predecessors();

  const Span span = p.sequences.span(sequence);
  const int chunks = ceil_div<Index>(span.end - span.start, CHUNK);
  const auto chunk_at = [&](int turn) {
    return Chunk(p.sequences, sequence, span, BACKWARD ? chunks - 1 - turn : turn);
  };
  const auto fetch_ahead = [&](int turn) {
    if (turn < chunks) {
      const Chunk chunk = chunk_at(turn);
      Stage& stage = shared.stages[turn % STAGES];
      fetch_heads(stage, p, chunk, head);
      chunk.fetch<COPIERS>(stage.values, p.value, head, VALUE_WIDTH, 16 * first_strip);
      fetch<COPIERS>(stage.prepared, p.prepared[chunk.slot * p.heads + head]);
    }
    commit_copies();
  };
  if (copies) {
    FK_NO_UNROLL
    for (int turn = 1 - STAGES; turn < chunks; ++turn) {
      if (turn >= 0) await_copies<STAGES - 2>(), barrier();
      fetch_ahead(turn + STAGES - 1);
    }
    return;
  }

  Strip own;
  if (p.first_state.data) {
    own.for_each(strip, [&](float& x, int row, int column) {
      x = to_float(p.first_state.at(sequence, head, row, column));
    });
  }
  for (int turn = 0; turn < chunks; ++turn) {
    barrier();  // This chunk is there, and every warp has read the one before.
    if (!computes) continue;
    const Chunk chunk = chunk_at(turn);
    Kept* kept = KEEPS ? p.kept + (chunk.slot * p.heads + head) * STRIPS + strip : nullptr;
    if constexpr (BACKWARD) {
      own.retreat(shared.stages[turn % STAGES], warp, *kept);
    } else {
      ByTokens output = {};
      own.advance(shared.stages[turn % STAGES], warp, output, kept);
      FK_UNROLL
      for (int r = 0; !KEEPS && r < TOKEN_BLOCKS; ++r)
        chunk.store(p.output, head, 16 * r, 16 * strip, VALUE_WIDTH, output[r]);
    }
  }
  if (p.last_state.data) {
    own.for_each(strip, [&](float x, int row, int column) {
      p.last_state.at(sequence, head, row, column) = x;
    });
  }
}
