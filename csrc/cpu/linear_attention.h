// Linear attention, a token at a time: S = decay * S + outer(k, u) and output = scale * q S, where
// u = beta * (v - k (decay * S)), or without `delta` beta * v.
//
// A unit of work is one head of one sequence. Its tokens are staged a few at a time. They then pass
// over one strip of the state's columns after another, so that a strip stays in the first cache.
#pragma once
#include "tiles.h"

// [batch, token, head, channel], or for a state [sequence, head, row, column].
struct FourAxes {
  Row first;
  Index strides[3];

  Row at(Index a, Index b, Index c) const {
    return first.moved(a * strides[0] + b * strides[1] + c * strides[2]);
  }
};

struct RecurrenceParams {
  FourAxes query, key, value, log_decay, beta, first_state, output, last_state;
  Row boundaries;  // Null unless the sequences are packed.
  Index sequences, tokens, heads;
  Real scale, eps;
  Index key_width, value_width, group, by_channel, normalises, delta;
};

class Recurrence {
 public:
  Recurrence(const RecurrenceParams& p, Worker& worker)
      : p_(p),
        columns_(ceil_div(p.value_width, STRIP) * STRIP),
        state_(worker, p.key_width, columns_),
        queries_(worker, TOKENS, p.key_width),
        keys_(worker, TOKENS, p.key_width),
        decays_(worker, TOKENS, p.key_width),
        values_(worker, TOKENS, columns_) {}

  void run(Index sequence, Index head) {
    const Index batch = p_.boundaries ? 0 : sequence;
    const auto [start, end] = span_of(sequence);
    state_.clear(p_.key_width, columns_);
    for (Index row = 0; p_.first_state.first && row < p_.key_width; ++row)
      p_.first_state.at(sequence, head, row).read(p_.value_width, state_[row]);
    for (Index first = start; first < end; first += TOKENS) {
      const Index count = std::min(TOKENS, end - first);
      values_.clear(count, columns_);
      for (Index i = 0; i < count; ++i) stage(i, batch, first + i, head);
      for (Index column = 0; column < columns_; column += STRIP) advance(count, column);
      for (Index i = 0; i < count; ++i)
        p_.output.at(batch, first + i, head).write(p_.value_width, values_[i]);
    }
    for (Index row = 0; row < p_.key_width; ++row)
      p_.last_state.at(sequence, head, row).write(p_.value_width, state_[row]);
  }

 private:
  static constexpr int VECTORS = REGISTERS / 8;
  static constexpr Index TOKENS = 8, STRIP = VECTORS * LANES;

  std::pair<Index, Index> span_of(Index sequence) const {
    if (!p_.boundaries) return {0, p_.tokens};
    const Index start = p_.boundaries.integer(sequence), end = p_.boundaries.integer(sequence + 1);
    const bool starts_well = sequence ? start >= 0 : start == 0;
    const bool ends_well = sequence + 1 < p_.sequences ? end <= p_.tokens : end == p_.tokens;
    if (starts_well && ends_well && start <= end) return {start, end};
    throw std::out_of_range("the boundaries do not rise from 0 to the number of tokens");
  }

  float dot(const float* a, const float* b) const {
    Vec sums = {};
    for (Index i = 0; i < p_.key_width; i += LANES) sums += load(a + i) * load(b + i);
    return sum_of(sums);
  }

  void read_head(Row from, float factor, float* to) const {
    from.read(p_.key_width, to);
    if (p_.normalises) factor /= std::sqrt(dot(to, to) + p_.eps);
    for (Index i = 0; i < p_.key_width; i += LANES) store(load(to + i) * factor, to + i);
  }

  void stage(Index i, Index batch, Index token, Index head) {
    read_head(p_.query.at(batch, token, head / p_.group), p_.scale, queries_[i]);
    read_head(p_.key.at(batch, token, head / p_.group), 1.0f, keys_[i]);
    p_.value.at(batch, token, head).read(p_.value_width, values_[i]);
    betas_[i] = p_.beta.at(batch, token, head).value(0);
    query_keys_[i] = dot(queries_[i], keys_[i]);
    const Row logs = p_.log_decay.at(batch, token, head);
    if (p_.by_channel) {
      logs.read(p_.key_width, decays_[i]);
      for (Index row = 0; row < p_.key_width; ++row) decays_[i][row] = std::exp(decays_[i][row]);
    } else {
      std::fill_n(decays_[i], p_.key_width, std::exp(logs.value(0)));
    }
  }

  // The outputs take the values' place. Reading after the write is reading before it, plus
  // (q . k) u, so each token's write waits for the next token's pass over the rows.
  void advance(Index count, Index column) const {
    const Panel state = state_.from(0, column);
    const Index rows = p_.key_width;
    Vec written[VECTORS] = {};
    for (Index i = 0; i < count; ++i) {
      const float *query = queries_[i], *key = keys_[i], *decay = decays_[i];
      const float* earlier_key = keys_[std::max<Index>(i - 1, 0)];
      Vec predicted[VECTORS] = {}, read[VECTORS] = {};
      for (Index row = 0; row < rows; ++row) {
        const float earlier = earlier_key[row], factor = decay[row], k = key[row], q = query[row];
        FK_UNROLL
        for (int j = 0; j < VECTORS; ++j) {
          const Vec decayed = (load(state[row] + j * LANES) + earlier * written[j]) * factor;
          store(decayed, state[row] + j * LANES);
          predicted[j] += k * decayed;
          read[j] += q * decayed;
        }
      }
      FK_UNROLL
      for (int j = 0; j < VECTORS; ++j) {
        float* value = values_[i] + column + j * LANES;
        written[j] = betas_[i] * (p_.delta ? load(value) - predicted[j] : load(value));
        store(read[j] + query_keys_[i] * written[j], value);
      }
    }
    for (Index row = 0; row < rows; ++row) {
      FK_UNROLL
      for (int j = 0; j < VECTORS; ++j)
        store(load(state[row] + j * LANES) + keys_[count - 1][row] * written[j],
              state[row] + j * LANES);
    }
  }

  const RecurrenceParams& p_;
  const Index columns_;
  const Panel state_, queries_, keys_, decays_, values_;
  float betas_[TOKENS], query_keys_[TOKENS];
};

inline void linear_attention(const RecurrenceParams& p, Worker& worker) {
  Recurrence recurrence(p, worker);
  for (Index unit; worker.take(unit);) recurrence.run(unit / p.heads, unit % p.heads);
}
