// The online softmax of flash attention, for a warp's 16 queries and a tile of keys at a time.
//
// With FOLDED, scores stay as the product gave them, and the scale joins the exponent's one fused
// multiply-add. That needs a positive scale, no bias, and a masked score that hides its key.
// Constants: QUERY_TILE, KEY_TILE, FOLDED, FILLED (the masked score is finite), BIAS_VECTOR,
// STAGED_BIAS, VALUE_WIDTH, WIDE_RESULT, and those of the headers.
#pragma once
#include "portable/attention/fragments.h"
#include "portable/attention/partial.h"
#include "portable/attention/scores.h"
#include "portable/attention/summary.h"

constexpr int VALUE_COLUMNS = padded_width(VALUE_WIDTH);

using Scores = float[KEY_TILE / 2];
using Weighted = float[VALUE_COLUMNS / 2];

struct Problem {
  ScoreParams scores;
  DropoutParams dropout;
  Summary summary;
  Output output;
  Heads<float> log_sum_exp;  // Rounded, and what that lost. Null if it is not wanted.
  Heads<float> wide_result;  // With WIDE_RESULT, the result before it is rounded.
  Index batches, heads, group, queries, keys;
};

struct Softmax {
  static constexpr int WORDS = KEY_TILE / 32;
  // Stands for a finite masked score when FOLDED. A power of two is scaled without rounding.
  static constexpr float FOLDED_FILL = -0x1p60f;

  // With none, the highest weight is exactly 1, and loses nothing when it is rounded to T.
  static constexpr float SLACK = WIDE_RESULT ? 0.0f : 5.0f;

  const Problem& p;
  const Job job;
  const int first_query, t;
  const Dropout dropout;
  float peak[2] = {-FK_INFINITY, -FK_INFINITY};  // When FOLDED, as a power of two.
  float total[2] = {}, rescale[2] = {};
  Pack<u32, WORDS> bits[2];

  FK_FUNCTION Softmax(const Problem& p, Job job, int warp, int lane)
      : p(p),
        job(job),
        first_query(job.tile * QUERY_TILE + 16 * warp + lane / 4),
        t(lane % 4),
        dropout(p.dropout, job.batch, job.head) {}

  // Call this early: the bits then arrive while the scores are computed.
  FK_FUNCTION void load_mask(Visit visit) {
    if (!MASKED || !visit.mixed()) return;
    FK_UNROLL
    for (int row = 0; row < 2; ++row) {
      bits[row] = load<WORDS>(p.summary.bits.at(job.batch, job.head, query(row)).data +
                              visit.tile() * WORDS);
    }
  }

  // Turns products into weights. With a STAGED_BIAS, `add_staged_bias()` adds it to the scores.
  template <class AddBias>
  FK_FUNCTION void add_tile(Scores& scores, Visit visit, AddBias add_staged_bias) {
    FK_UNROLL
    for (int n = 0; n < KEY_TILE / 2; ++n) scores[n] = scaled(scores[n]);
    if (visit.mixed()) {
      if constexpr (STAGED_BIAS) add_staged_bias();
      add_computed_bias<true>(scores, p.scores.bias, visit.tile() * KEY_TILE);
      FK_UNROLL
      for (int row = 0; row < 2; ++row) alter(scores, row, visit.tile() * KEY_TILE);
    } else {
      add_computed_bias<false>(scores, p.scores.bias, visit.tile() * KEY_TILE);
    }
    FK_UNROLL
    for (int row = 0; row < 2; ++row) exponentiate(scores, row);
    if constexpr (DROPS) drop(scores, visit.tile() * KEY_TILE);
  }

  FK_FUNCTION void add_tile(Scores& scores, Visit visit) {
    add_tile(scores, visit, [] {});
  }

  // Brings the earlier tiles' result to the scale of the latest weights.
  FK_FUNCTION void update(Weighted& weighted) const {
    if (!ballot(rescale[0] != 1.0f || rescale[1] != 1.0f)) return;
    FK_UNROLL
    for (int n = 0; n < VALUE_COLUMNS / 2; ++n) weighted[n] *= rescale[n / 2 % 2];
  }

  FK_FUNCTION void store(const Weighted& weighted) const {
    FK_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool filled = FOLDED && FILLED && peak[row] == FOLDED_FILL * exponent_scale();
      const float highest = filled   ? p.scores.masked_score
                            : FOLDED ? peak[row] * (1 / LOG2_E)
                                     : peak[row];
      const Partial all = p.output.with_sink(job.head, {highest, lane_sum<4>(total[row]), 1.0f});
      const bool stores = first_query + 8 * row < p.queries;
      if (p.log_sum_exp.data && stores && t == 0) {
        GLOBAL float* terms = p.log_sum_exp.at(job.batch, job.head, query(row)).data;
        const float logarithm = logf(all.total), rounded = all.peak + logarithm;
        terms[0] = rounded, terms[1] = all.total == 0.0f ? 0.0f : all.peak - rounded + logarithm;
      }
      const float factor = DROPS ? all.quotient() * p.dropout.gain : all.quotient();
      store_row<VALUE_WIDTH>(p.output.y.at(job.batch, job.head, query(row)).data, weighted, row,
                             factor, stores, t);
      if (WIDE_RESULT && stores) store_wide(weighted, row, factor);
    }
  }

 private:
  // Spare rows repeat the last one; their results are never stored.
  FK_FUNCTION int query(int row) const {
    return smaller<int>(first_query + 8 * row, p.queries - 1);
  }

  FK_FUNCTION void store_wide(const Weighted& weighted, int row, float factor) const {
    GLOBAL float* y = p.wide_result.at(job.batch, job.head, query(row)).data + 2 * t;
    FK_UNROLL
    for (int i = 0; i < VALUE_COLUMNS / 4; ++i) {
      if (column(i) + 2 * t < VALUE_WIDTH) y[column(i)] = weighted[place(row, i)] * factor;
    }
  }

  FK_FUNCTION float exponent_scale() const {
    return (CAPPED ? p.scores.cap : p.scores.scale) * LOG2_E;
  }

  FK_FUNCTION float scaled(float product) const {
    if constexpr (!CAPPED) return FOLDED ? product : product * p.scores.scale;
    const float capped = share_of_cap(p.scores, product);
    return FOLDED ? capped : capped * p.scores.cap;
  }

  // Both rows at once, so that they share the loads of what varies by key alone. A plain tile is
  // whole, and one element of each row stands for an input that varies by score.
  template <bool MIXED, class Source>
  FK_FUNCTION void add_computed_bias(Scores& scores, const Source& source, int first_key) const {
    if constexpr (is_same<Source, BiasExpression>) {
      RowExpression rows[2] = {source.at(job.batch, job.head, query(0)),
                               source.at(job.batch, job.head, query(1))};
      FK_UNROLL
      for (int row = 0; row < 2; ++row) rows[row].load_inputs<MIXED ? 0u : BY_SCORE>(first_key);
      FK_UNROLL
      for (int i = 0; i < KEY_TILE / 4; i += 2) {
        const int key = first_key + 2 * t + column(i);
        // Or the assembler starts all the tile's loads at once, and spills what they give.
        if (MIXED && i > 0 && i % 8 == 0) warp_barrier();
        rows[0].load_inputs<BY_KEY, 2, !MIXED>(key, p.keys);
        rows[1].share_keys(rows[0]);
        FK_UNROLL
        for (int row = 0; row < 2; ++row) {
          if (MIXED) rows[row].load_inputs<BY_SCORE, 2, false>(key, p.keys);
          FK_UNROLL
          for (int n = 0; n < 2; ++n) {
            float& score = scores[place(row, i + n)];
            score = with_bias(score, bias_of(rows[row].inputs[n]));
          }
        }
      }
    }
  }

  template <class Source>
  FK_FUNCTION void add_stored_bias(Scores& scores, const Source& source, int row, int key) const {
    if constexpr (BIASED && !STAGED_BIAS && !is_same<Source, BiasExpression>) {
      constexpr int N = smaller(BIAS_VECTOR, 2);
      const int keys = p.keys;
      const Row<const Bias> whole = source.at(job.batch, job.head, query(row));
      const Index step = UNIT_STEPS ? 1 : whole.step;
      const Row<const Bias> bias = {whole.data + key * step, step};
      FK_UNROLL
      for (int i = 0; i < KEY_TILE / 4; ++i) {
        // Clamping the key instead would give each load an address of its own.
        const int first = column(i - i % N);
        const float level = (first < keys - key ? bias.load<N>(first) : Pack<Bias, N>{})[i % N];
        scores[place(row, i)] = with_bias(scores[place(row, i)], level);
      }
    }
  }

  // Whether only the bias makes this a mixed tile, for the whole warp.
  FK_FUNCTION bool is_all_kept(int row, int first_key) const {
    if constexpr (!MASKED) return first_key + KEY_TILE <= p.keys;
    u32 common = ~0u;
    FK_UNROLL
    for (int word = 0; word < WORDS; ++word) common &= bits[row].words[word];
    return !ballot(~common);
  }

  FK_FUNCTION void drop(Scores& weights, int first_key) const {
    FK_UNROLL
    for (int n = 0; n < KEY_TILE / 8; ++n) {
      const int i = n / 2 * 4 + n % 2;
      const Dropout::Draw draw = dropout.draw(first_query, first_key + 2 * t + column(i));
      FK_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (!draw.keeps(j / 2, j % 2)) weights[place(j / 2, i + j % 2 * 2)] = 0.0f;
      }
    }
  }

  FK_FUNCTION void alter(Scores& scores, int row, int first_key) const {
    const int keys = p.keys, key = first_key + 2 * t;
    add_stored_bias(scores, p.scores.bias, row, key);
    if (BIASED && !CAUSAL && is_all_kept(row, first_key)) return;
    const float fill = !FILLED ? -FK_INFINITY : FOLDED ? FOLDED_FILL : p.scores.masked_score;
    const int visible = (CAUSAL ? smaller(query(row) + 1, keys) : keys) - key;
    FK_UNROLL
    for (int i = 0; i < KEY_TILE / 4; ++i) {
      // The mask's bits are 0 past the last key.
      bool kept = !MASKED || bits[row].words[i / 8] >> 2 * t >> column(i % 8) & 1;
      if (CAUSAL || !MASKED) kept &= column(i) < visible;
      if (!kept) scores[place(row, i)] = fill;
    }
    if (!FILLED || first_key + KEY_TILE <= keys) return;
    FK_UNROLL
    for (int i = 0; i < KEY_TILE / 4; ++i) {
      if (key + column(i) >= keys) scores[place(row, i)] = -FK_INFINITY;
    }
  }

  FK_FUNCTION void exponentiate(Scores& scores, int row) {
    float highest = scores[place(row, 0)];
    FK_UNROLL
    for (int i = 1; i < KEY_TILE / 4; ++i) highest = fmaxf(highest, scores[place(row, i)]);
    highest = fmaxf(highest, shuffle_xor(highest, 1));
    highest = fmaxf(highest, shuffle_xor(highest, 2));
    if (FOLDED) highest *= exponent_scale();
    // Weights may exceed 1 a little. The peak then seldom moves, and results need no rescaling.
    highest = highest > peak[row] + SLACK ? highest : peak[row];
    const float shift = shift_for(highest);
    rescale[row] = FOLDED ? fast_exp2(peak[row] - shift) : fast_exp(peak[row] - shift);
    peak[row] = highest;
    total[row] *= rescale[row];
    FK_UNROLL
    for (int i = 0; i < KEY_TILE / 4; ++i) {
      float& score = scores[place(row, i)];
      score = FOLDED ? fast_exp2(fmaf(score, exponent_scale(), -shift)) : fast_exp(score - shift);
      total[row] += score;
    }
  }
};
