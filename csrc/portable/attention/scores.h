// What happens to a score between the product and the softmax, and which keys that hides.
// Constants: MASKED, BIASED, CAUSAL, CAPPED, ROUND_SCORES, DROPS, and those of the header.
#pragma once
#include "portable/attention/bias.h"
#include "portable/attention/dropout.h"

// A key this far down has no weight, provided that its row has a key above half of it.
constexpr float HIDDEN = is_same<T, f16> ? -6e4f : -1e9f;

struct ScoreParams {
  Heads<const bool> mask;
  BiasSource bias;
  Real scale, cap, masked_score;
};

// A soft-capped score, over the cap.
FK_FUNCTION float share_of_cap(const ScoreParams& p, float product) {
  const float x = product * (p.scale * fast_reciprocal(p.cap));
  return is_same<T, bf16> || ROUND_SCORES ? rough_tanh(x) : tanhf(x);
}

FK_FUNCTION float with_bias(float score, float bias) {
  score += bias;
  // In 16 bits a large bias swallows the score, so a row that it hides whole is an average.
  return ROUND_SCORES && is_same<Bias, T> && score < -1024.0f ? rounded_to<T>(score) : score;
}

struct RowScores {
  struct Entry {
    bool kept;
    BiasValue bias;
  };

  const ScoreParams& p;
  const Row<const bool> mask;
  const RowBias bias;
  const int query;

  FK_FUNCTION RowScores(const ScoreParams& p, Index batch, Index head, int query)
      : p(p),
        mask(p.mask.at(batch, head, query)),
        bias(p.bias.at(batch, head, query)),
        query(query) {}

  FK_FUNCTION Entry load(int key) const {
    return {bool((!MASKED || mask.data[key * mask.step]) & (!CAUSAL || key <= query)),
            BIASED ? bias_at(bias, key) : BiasValue{}};
  }

  // The key's final score if its product were 0.
  FK_FUNCTION float level(int key) const {
    const Entry entry = load(key);
    return entry.kept ? to_float(entry.bias) : float(p.masked_score);
  }

  FK_FUNCTION float finish(float product, const Entry& entry) const {
    float score = product * p.scale;
    if constexpr (CAPPED) score = tanhf(score / p.cap) * p.cap;
    if constexpr (BIASED) score = with_bias(score, to_float(entry.bias));
    return entry.kept ? score : float(p.masked_score);
  }
};
