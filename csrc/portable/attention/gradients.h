// From attention's products to the gradients of its scores, for a warp's 16 tokens and a tile of
// others at a time.
//
// Its own tokens are queries and the others are keys; or, if OF_KEYS, the reverse. One pass of each
// kind gives all the gradients with no atomic addition, so they repeat exactly.
// With BY_QUERY_HEAD, keys and values get a gradient from each query head, to be added up later.
// Constants: BY_QUERY_HEAD, QUERY_TILE, KEY_TILE, OF_KEYS, OF_BIAS, KEY_WIDTH, VALUE_WIDTH, and
// those of the headers.
#pragma once
#include "portable/attention/fragments.h"
#include "portable/attention/query_terms.h"
#include "portable/attention/scores.h"
#include "portable/attention/summary.h"

constexpr int OWN_TILE = OF_KEYS ? KEY_TILE : QUERY_TILE,
              OTHER_TILE = OF_KEYS ? QUERY_TILE : KEY_TILE;
static_assert(!OF_BIAS || !(OF_KEYS || CAPPED));

using Scores = float[OTHER_TILE / 2];
using KeyChannels = float[padded_width(KEY_WIDTH) / 2];
using ValueChannels = float[OF_KEYS ? padded_width(VALUE_WIDTH) / 2 : 16];

// The queries and the result's gradient, or the keys and the values.
struct Side {
  Heads<const T> scored, weighted;
};

struct Problem {
  ScoreParams scores;
  DropoutParams dropout;
  Summary summary;  // Its lists are for the own tiles, of each head of queries.
  GLOBAL const QueryPair* pairs;
  Heads<T> of_own, of_values;
  Heads<Bias> of_bias;
  Index batches, heads, group, queries, padded_queries, keys;

  FK_FUNCTION int own_heads() const { return OF_KEYS ? heads / group : heads; }
  FK_FUNCTION int own_tokens() const { return OF_KEYS ? keys : queries; }
  FK_FUNCTION int other_tokens() const { return OF_KEYS ? queries : keys; }
  FK_FUNCTION int other_head(int query_head) const {
    return OF_KEYS ? query_head : query_head / int(group);
  }

  FK_FUNCTION Job job_of(u32 block) const {
    const u32 tiles = ceil_div(own_tokens(), OWN_TILE), of_batch = block / tiles;
    return {int(of_batch / own_heads()), int(of_batch % own_heads()), int(block % tiles)};
  }

  // The heads of queries that a job goes through.
  FK_FUNCTION int query_heads() const { return OF_KEYS && !BY_QUERY_HEAD ? group : 1; }
  FK_FUNCTION int query_head(Job job, int i) const { return job.head * query_heads() + i; }

  FK_FUNCTION GLOBAL const QueryPair* pair_of(int batch, int head, int query) const {
    return pairs + ((batch * heads + head) * padded_queries + query) / 2;
  }
};

struct Gradients {
  static constexpr int WORDS = OTHER_TILE / 32;

  const Problem& p;
  const Job job;
  const int first_own, lane, t;
  QueryPair own = {};  // Of this lane's two rows, if they are queries.
  u32 bits[OF_KEYS ? 1 : 2][WORDS];

  FK_FUNCTION Gradients(const Problem& p, Job job, int warp, int lane)
      : p(p),
        job(job),
        first_own(job.tile * OWN_TILE + 16 * warp + lane / 4),
        lane(lane),
        t(lane % 4) {
    FK_UNROLL
    for (int row = 0; !OF_KEYS && row < 2; ++row) {
      GLOBAL const QueryPair* pair = p.pair_of(job.batch, job.head, own_token(row));
      const int member = own_token(row) % 2;
      own.usual.shifts[row] = pair->usual.shifts[member],
      own.usual.sums[row] = pair->usual.sums[member];
      own.rounded[row] = pair->rounded[member], own.remainders[row] = pair->remainders[member];
    }
  }

  // Call this early: the bits then arrive while the products are computed. A warp's keys are all
  // in one word, so if OF_KEYS each lane fetches that of another query.
  FK_FUNCTION void load_mask(int head, Visit visit) {
    if (!MASKED || !visit.mixed()) return;
    const int first = visit.tile() * OTHER_TILE;
    FK_UNROLL
    for (int n = 0; n < (OF_KEYS ? 1 : 2) * WORDS; ++n) {
      const int row = n / WORDS, word = n % WORDS;
      const int query = OF_KEYS ? other_token(first + 32 * word + lane) : own_token(row);
      bits[row][word] = p.summary.bits.at(job.batch, head, query)
                            .data[OF_KEYS ? first_own / 32 : first / 32 + word];
    }
  }

  // Hands each fragment's four weights to `take(fragment, weights)`, and leaves in place of each
  // product the slope of its weight, less the scale. If OF_KEYS, `pairs` are those of the tile.
  // The slope of a weight that is dropped gets the sign bit.
  template <class Pairs, class Take>
  FK_FUNCTION void weigh(Scores& products, int head, Visit visit, Pairs pairs, Take take) const {
    const Dropout dropout(p.dropout, job.batch, head);
    const auto for_each_fragment = [&](auto weigh_one) {
      FK_UNROLL
      for (int i = 0; i < OTHER_TILE / 8; i += 2) {
        float weights[8];
        weigh_one(i, weights), weigh_one(i + 1, weights + 4);
        if (DROPS) drop(dropout, visit.tile() * OTHER_TILE + 8 * i, weights, products + 4 * i);
        take(i, weights), take(i + 1, weights + 4);
      }
    };
    if (visit.mixed()) {
      return for_each_fragment([&](int i, float* weights) {
        weigh_altered(products + 4 * i, weights, head, visit, i, pairs + (OF_KEYS ? 4 * i + t : 0));
      });
    }
    const float factor = (CAPPED ? p.scores.cap : p.scores.scale) * LOG2_E;
    for_each_fragment([&](int i, float* weights) {
      FK_UNROLL
      for (int j = 0; j < 4; ++j) {
        const float shift =
            OF_KEYS ? pairs[4 * i + t].usual.shifts[j % 2] : own.usual.shifts[j / 2];
        const float x = CAPPED ? share_of_cap(p.scores, products[4 * i + j]) : products[4 * i + j];
        weights[j] = fast_exp2(fmaf(x, factor, -shift));
        products[4 * i + j] = CAPPED ? weights[j] * (1.0f - x * x) : weights[j];
      }
    });
  }

  // Turns those slopes into the gradients of the products, less the scale.
  template <class Pairs>
  FK_FUNCTION void differentiate(Scores& slopes, const Scores& of_weights, Visit visit,
                                 Pairs pairs) const {
    FK_UNROLL
    for (int n = 0; n < OTHER_TILE / 2; ++n) {
      const int row = n / 2 % 2, key = visit.tile() * KEY_TILE + n / 4 * 8 + 2 * t + n % 2;
      const float sum = OF_KEYS ? pairs[n / 4 * 4 + t].usual.sums[n % 2] : own.usual.sums[row];
      if constexpr (DROPS) {
        const bool kept = int(float_as_bits(slopes[n])) >= 0;
        slopes[n] = fabsf(slopes[n]) * (kept ? fmaf(of_weights[n], p.dropout.gain, -sum) : -sum);
      } else {
        slopes[n] *= of_weights[n] - sum;
      }
      if (OF_BIAS && is_present(row) && key < p.keys)
        p.of_bias.at(job.batch, job.head, own_token(row)).data[key] = from_float<Bias>(slopes[n]);
    }
  }

  FK_FUNCTION void store(const KeyChannels& of_own, const ValueChannels& of_values) const {
    FK_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto to = [&](const Heads<T>& x) {
        return x.at(job.batch, job.head, own_token(row)).data;
      };
      store_row<KEY_WIDTH>(to(p.of_own), of_own, row, p.scores.scale, is_present(row), t);
      if constexpr (OF_KEYS)
        store_row<VALUE_WIDTH>(to(p.of_values), of_values, row,
                               DROPS ? float(p.dropout.gain) : 1.0f, is_present(row), t);
    }
  }

 private:
  // Spare tokens stand for the last one, and have no effect.
  FK_FUNCTION bool is_present(int row) const { return first_own + 8 * row < p.own_tokens(); }
  FK_FUNCTION int own_token(int row) const {
    return smaller(first_own + 8 * row, p.own_tokens() - 1);
  }
  FK_FUNCTION int other_token(int token) const { return smaller(token, p.other_tokens() - 1); }

  // Two fragments, from this other token on.
  FK_FUNCTION void drop(const Dropout& dropout, int first, float* weights, float* slopes) const {
    FK_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const int other = first + 2 * t + odd;
      const Dropout::Draw draw =
          OF_KEYS ? dropout.draw(other, first_own) : dropout.draw(first_own, other);
      FK_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int row = j % 2, fragment = j / 2, n = 4 * fragment + 2 * row + odd;
        if (OF_KEYS ? draw.keeps(fragment, row) : draw.keeps(row, fragment)) continue;
        weights[n] = 0.0f, slopes[n] = bits_as_float(float_as_bits(slopes[n]) | 0x80000000u);
      }
    }
  }

  template <class Pairs>
  FK_FUNCTION void weigh_altered(float* products, float* weights, int head, Visit visit,
                                 int fragment, Pairs pair) const {
    FK_UNROLL
    for (int j = 0; j < 4; ++j) {
      const int row = j / 2, in_word = fragment % 4 * 8 + 2 * t + j % 2;
      const int other = visit.tile() * OTHER_TILE + fragment / 4 * 32 + in_word;
      const int query = OF_KEYS ? other_token(other) : own_token(row);
      const int key = OF_KEYS ? own_token(row) : other_token(other);
      bool kept = !CAUSAL || key <= query;
      if constexpr (MASKED && OF_KEYS) {
        const float word = shuffle(bits_as_float(bits[0][fragment / 4]), in_word);
        kept &= float_as_bits(word) >> (first_own + 8 * row) % 32 & 1;
      } else if constexpr (MASKED) {
        kept &= bits[row][fragment / 4] >> in_word & 1;
      }
      const float x = CAPPED ? share_of_cap(p.scores, products[j]) : products[j];
      float score = x * (CAPPED ? p.scores.cap : p.scores.scale);
      if constexpr (BIASED)
        score = with_bias(score, p.scores.bias.at(job.batch, head, query).load<1>(key)[0]);
      float exponent = kept ? score : float(p.scores.masked_score);
      exponent -= OF_KEYS ? pair->rounded[j % 2] : own.rounded[row];
      exponent -= OF_KEYS ? pair->remainders[j % 2] : own.remainders[row];
      // Beside a huge bias, a score may round otherwise than it did in the forward pass.
      weights[j] = !OF_KEYS && other != key ? 0.0f : fast_exp(exponent > 0.0f ? 0.0f : exponent);
      products[j] = !kept ? 0.0f : CAPPED ? weights[j] * (1.0f - x * x) : weights[j];
    }
  }
};
