// Products of a chunk's tokens, whose terms decay with their channels. Without BY_CHANNEL they are
// plain products, and `Factors` has the decays.
//
// exp(G_i - G_j) is split at a token between the two, so that neither factor can overflow. The
// chunk is halved again and again, and a pair is split at the cut that first parts it. So each
// level of cuts is one product, of which the pairs that it parts are kept. Level 0 is the diagonal.
#pragma once
#include "ampere/chunks.h"

constexpr int GATE_CHANNELS = BY_CHANNEL ? 16 * KEY_BLOCKS : 1;

// A number for each token and channel of the gate. Padded against bank conflicts.
struct alignas(16) ByGate {
  float at[CHUNK][GATE_CHANNELS + 8 * BY_CHANNEL];
};

struct ChannelDecays {
  ByGate logs;  // G

  // A thread for each channel.
  template <class Decay>
  FK_FUNCTION void sum_logs(const FourAxes<const Decay>& given, const Chunk& chunk, int head) {
    const int channel = thread_index();
    if (!BY_CHANNEL || channel >= GATE_CHANNELS) return;
    float own[CHUNK], sum = 0.0f;
    FK_UNROLL
    for (int i = 0; i < CHUNK; ++i) {
      const bool exists = i < chunk.tokens && channel < KEY_WIDTH;
      own[i] = exists ? to_float(given.at(chunk.batch, chunk.first + i, head, channel)) : 0.0f;
    }
    FK_UNROLL
    for (int i = 0; i < CHUNK; ++i)
      logs.at[i][channel] = sum += own[i] < LOWEST_LOG ? LOWEST_LOG : own[i];
  }

  FK_FUNCTION float from_start(int token, int channel) const {
    return BY_CHANNEL ? fast_exp(logs.at[token][channel]) : 1.0f;
  }
  FK_FUNCTION float to_end(int token, int channel) const {
    return BY_CHANNEL ? fast_exp(logs.at[CHUNK - 1][channel] - logs.at[token][channel]) : 1.0f;
  }

  // A level is named by the length of its halves.
  FK_FUNCTION float to_cut(int level, int token, int channel) const {
    const int cut =
        level ? (token & -2 * level) + level - 1 : token;  // A branch would stall loads.
    const float after_cut = logs.at[token][channel] - logs.at[cut][channel];
    return fast_exp(token & level ? after_cut : -after_cut);
  }

  // Calls `use(level)` for each that parts tokens of these two blocks.
  template <class Use>
  static FK_FUNCTION void for_each_level(int r, int c, const Use& use) {
    FK_NO_UNROLL
    for (int level = r == c ? 8 : (r ^ c) == 1 ? 16 : 32;; level /= 2) {
      use(level);
      if (r != c || !level) break;
    }
  }

  // Whether it parts number `n` of a block, or of the block's mirror image.
  static FK_FUNCTION bool parts(int level, int n) {
    const int differing = row_of(n) ^ column_of(n);
    return level >= 16 || (level ? differing >= level && differing < 2 * level : !differing);
  }

  FK_FUNCTION Fragment to_cut(int level, const KeyTile& x, int r, int k) const {
    const Fragment stored = x.get(r, k);
    return fragment_of([&](int n) {
      return stored[n] * to_cut(level, 16 * r + row_of(n), 16 * k + column_of(n));
    });
  }

  // Block (r, c) of `rows` times `keys`. What lies above the diagonal means nothing.
  FK_FUNCTION void find_products(Block& products, const KeyTile& rows, const KeyTile& keys, int r,
                                 int c) const {
    if constexpr (BY_CHANNEL) {
      for_each_level(r, c, [&](int level) {
        Block all = {};
        FK_UNROLL
        for (int k = 0; k < KEY_BLOCKS; ++k)
          multiply(all, to_cut(level, rows, r, k), to_cut(level, keys, c, k));
        FK_UNROLL
        for (int n = 0; n < 8; ++n)
          if (parts(level, n)) products[n] = all[n];
      });
    } else {
      FK_UNROLL
      for (int k = 0; k < KEY_BLOCKS; ++k) multiply(products, rows.get(r, k), keys.get(c, k));
    }
  }

  // Adds to the tokens of block `r` those of block `c` of `x`, times the weights between them.
  FK_FUNCTION void add_weighted(ByChannels& sum, const Fragment& weights, const KeyTile& x, int r,
                                int c) const {
    if constexpr (BY_CHANNEL) {
      for_each_level(r, c, [&](int level) {
        const Fragment kept = fragment_of([&](int n) { return parts(level, n) ? weights[n] : 0; });
        FK_UNROLL
        for (int k = 0; k < KEY_BLOCKS; ++k) {
          const Fragment stored = x.transposed(c, k);
          Block part = {};
          multiply(part, kept, fragment_of([&](int n) {
                     return stored[n] * to_cut(level, 16 * c + column_of(n), 16 * k + row_of(n));
                   }));
          FK_UNROLL
          for (int n = 0; n < 8; ++n)
            sum[k][n] += part[n] * to_cut(level, 16 * r + row_of(n), 16 * k + column_of(n));
        }
      });
    } else {
      FK_UNROLL
      for (int k = 0; k < KEY_BLOCKS; ++k) multiply(sum[k], weights, x.transposed(c, k));
    }
  }
};
