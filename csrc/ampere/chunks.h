// Linear attention in chunks of tokens. Let S be the state on entry,
// G_i the sum of the logarithms of the decays up to token i, and Q and K normalised and scaled:
//
//   P_ij = exp(G_i - G_j) Q_i . K_j, for j <= i     A_ij = beta_i exp(G_i - G_j) K_i . K_j, for j <
//   i U = (I + A)^-1 beta (V - exp(G) K S)            or without DELTA, beta V output = exp(G) Q S
//   + P U                       next S = exp(G_last) S + (exp(G_last - G) K)^T U
//
// Queries and keys are multiplied as they are stored, and their factors applied to the products.
// With a gate BY_CHANNEL, the decays are instead applied to the operands: see channel_decays.h.
// Constants: T, KEY_WIDTH, VALUE_WIDTH, GROUP (the heads that share a key), NORMALISES, DELTA.
#pragma once
#include "ampere/blocks.h"
#include "portable/recurrence/sequences.h"

constexpr int CHUNK = 64, TOKEN_BLOCKS = CHUNK / 16;
constexpr int KEY_BLOCKS = ceil_div(KEY_WIDTH, 16), STRIPS = ceil_div(VALUE_WIDTH, 16);

constexpr float LOWEST_LOG = -128.0f;  // Its exponential is 0.

using ByChannels = Block[KEY_BLOCKS];
using KeyTile = Tile<CHUNK, 16 * KEY_BLOCKS>;

// The blocks on and below the diagonal of a matrix of tokens by tokens.
struct Triangle {
  StoredBlock blocks[TOKEN_BLOCKS * (TOKEN_BLOCKS + 1) / 2];

  FK_FUNCTION StoredBlock& operator()(int r, int c) { return blocks[r * (r + 1) / 2 + c]; }
  FK_FUNCTION const StoredBlock& operator()(int r, int c) const {
    return blocks[r * (r + 1) / 2 + c];
  }
};

struct alignas(16) Factors {
  float logs[CHUNK], beta[CHUNK];        // The former are G.
  float query[CHUNK], key[CHUNK];        // One over their lengths, if it NORMALISES.
  float reading[CHUNK];                  // A query's factor, with the scale and exp(G).
  float predicting[CHUNK], late[CHUNK];  // A key's, with exp(G) and with exp(G_last - G).

  FK_FUNCTION float decay(int from, int to) const { return fast_exp(logs[to] - logs[from]); }
  FK_FUNCTION float whole_decay() const { return expf(logs[CHUNK - 1]); }
};

// What does not depend on the state.
struct Prepared {
  Factors factors;
  Triangle triangles[1 + DELTA];

  FK_FUNCTION const Triangle& scores() const { return triangles[0]; }
  // (I + A)^-1, with each block transposed.
  FK_FUNCTION const Triangle& inverse() const { return triangles[DELTA]; }
};

// A chunk's queries and keys as a scan multiplies them, if its gate is BY_CHANNEL.
struct Decayed {
  KeyTile queries, keys, late_keys;  // Times exp(G), and the last times exp(G_last - G).
  float whole_decays[16 * KEY_BLOCKS];
};

// What a scan keeps of a chunk, for a strip of 16 value channels, which are these blocks' rows.
// Forward, S and U. Backward, the gradients of the next S and of beta (V - exp(G) K S).
struct Kept {
  StoredBlock state[KEY_BLOCKS], tokens[TOKEN_BLOCKS];
};

struct Chunk {
  int batch, tokens;
  Index first, slot;  // The former is a token. The latter numbers the chunk's records.

  FK_FUNCTION Chunk(const Sequences& all, int sequence, const Span& span, Index number)
      : batch(span.batch), first(span.start + number * CHUNK) {
    tokens = smaller<Index>(CHUNK, span.end - first);
    slot = first_slot(all, sequence) + number;
  }

  // Packed sequences each get a slot more, for their last tokens. So some slots have no tokens.
  static FK_FUNCTION Index first_slot(const Sequences& all, int sequence) {
    if (all.boundaries.data) return all.boundary(sequence) / CHUNK + sequence;
    return sequence * ceil_div<Index>(all.tokens, CHUNK);
  }

  static FK_FUNCTION Chunk in_slot(const Sequences& all, Index slot) {
    int low = 0;
    for (int high = all.count; high - low > 1;)
      (first_slot(all, (low + high) / 2) <= slot ? low : high) = (low + high) / 2;
    const Span span = all.span(low);
    const Index number = slot - first_slot(all, low);
    return {all, low, number < 0 ? Span{} : span, number < 0 ? 0 : number};
  }

  template <int COPIERS, class AnyTile>
  FK_FUNCTION void fetch(AnyTile& tile, const FourAxes<const T>& x, int head, int columns,
                         int first_column = 0) const {
    tile.template fetch<COPIERS>(&x.at(batch, first, head, first_column), x.strides[1], tokens,
                                 columns - first_column);
  }

  // Stores the block that starts at this token of the chunk and this column, up to their ends.
  template <class Out>
  FK_FUNCTION void store(const FourAxes<Out>& to, int head, int token, int column, int columns,
                         const Block& block) const {
    FK_UNROLL
    for (int n = 0; n < 8; n += 2) {
      if (token + row_of(n) < tokens && column + n / 4 * 8 < columns)
        ::store(&to.at(batch, first + token + row_of(n), head, 0) + column + column_of(n),
                Pack<Out, 2>::of(block + n));
    }
  }
};
