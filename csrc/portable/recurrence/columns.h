// One token of linear attention: S = decay * S + outer(k, u) and output = scale * q S, where
// u = beta * (v - k (decay * S)), or without DELTA beta * v.
//
// The columns of a head's state are independent, and stay in registers. A block takes COLUMNS of
// them. PARTS lanes share two columns, each with every PARTS-th run of four rows.
// Constants: KEY_WIDTH, VALUE_WIDTH, BY_CHANNEL, NORMALISES, DELTA, THREADS.
#pragma once
#include "portable/recurrence/axes.h"

constexpr int PARTS = 8, COLUMNS = 2 * THREADS / PARTS;
constexpr int RUNS = (KEY_WIDTH + 4 * PARTS - 1) / (4 * PARTS), ROWS = RUNS * 4 * PARTS;
constexpr int STRIPS = (VALUE_WIDTH + COLUMNS - 1) / COLUMNS;
static_assert(ROWS == 32 * RUNS && COLUMNS <= 32);

struct Token {
  alignas(16) float query[ROWS];
  float key[ROWS], decay[BY_CHANNEL ? ROWS : 4], value[COLUMNS];
  float beta, query_key;
};

// A whole warp calls this, each lane with every 32nd channel, and zeros past the last.
FK_FUNCTION void stage_heads(SHARED Token& to, const float (&q)[RUNS], const float (&k)[RUNS],
                             float scale, float eps, int lane) {
  float query_squares = 0.0f, key_squares = 0.0f, products = 0.0f;
  FK_UNROLL
  for (int i = 0; i < RUNS; ++i)
    query_squares += q[i] * q[i], key_squares += k[i] * k[i], products += q[i] * k[i];
  const float key_factor = NORMALISES ? inverse_root(lane_sum<32>(key_squares) + eps) : 1.0f;
  const float query_factor =
      (NORMALISES ? inverse_root(lane_sum<32>(query_squares) + eps) : 1.0f) * scale;
  products = lane_sum<32>(products);
  FK_UNROLL
  for (int i = 0; i < RUNS; ++i) {
    to.query[32 * i + lane] = q[i] * query_factor;
    to.key[32 * i + lane] = k[i] * key_factor;
  }
  if (lane == 0) to.query_key = products * query_factor * key_factor;
}

// A lane's rows of two columns of the state.
struct Columns {
  const int part, first;  // The latter among the block's columns.
  float state[4 * RUNS][2] = {};

  FK_FUNCTION explicit Columns(int thread) : part(thread % PARTS), first(thread / PARTS * 2) {}

  FK_FUNCTION int row(int i) const { return i / 4 * 4 * PARTS + 4 * part + i % 4; }

  // Reading after the write is reading before it, plus (q . k) u. So one pass makes both sums.
  FK_FUNCTION void advance(SHARED const Token& token, float* outputs) {
    float keys[4 * RUNS], predicted[2] = {}, read[2] = {};
    FK_UNROLL
    for (int i = 0; i < 4 * RUNS; i += 4) {
      const auto q = ::load<4>(token.query + row(i)), k = ::load<4>(token.key + row(i));
      const auto decay = ::load<4>(token.decay + (BY_CHANNEL ? row(i) : 0));
      FK_UNROLL
      for (int n = 0; n < 8; ++n) {
        const int j = n / 2, column = n % 2;
        const float decayed = state[i + j][column] *= decay[BY_CHANNEL ? j : 0];
        keys[i + j] = k[j];
        predicted[column] += k[j] * decayed;
        read[column] += q[j] * decayed;
      }
    }
    FK_UNROLL
    for (int column = 0; column < 2; ++column) {
      const float known = DELTA ? lane_sum<PARTS>(predicted[column]) : 0.0f;
      const float written = token.beta * (token.value[first + column] - known);
      outputs[column] = lane_sum<PARTS>(read[column]) + token.query_key * written;
      FK_UNROLL
      for (int i = 0; i < 4 * RUNS; ++i) state[i][column] += keys[i] * written;
    }
  }

  // A state is moved DOWN rows or ACROSS columns at a time. At least one of the two is 1.
  template <int DOWN = 1, int ACROSS = 1, class Element>
  FK_FUNCTION void load(const FourAxes<Element>& from, int sequence, int head, int first_column) {
    for_each_run<DOWN, ACROSS>(first_column, [&](int i, int c, int column) {
      const auto run = ::load<DOWN * ACROSS>(&from.at(sequence, head, row(i), column));
      FK_UNROLL
      for (int n = 0; n < DOWN * ACROSS; ++n) state[i + n % DOWN][c + n % ACROSS] = run[n];
    });
  }

  template <int DOWN = 1, int ACROSS = 1, class Element>
  FK_FUNCTION void store(const FourAxes<Element>& to, int sequence, int head, int first_column) {
    for_each_run<DOWN, ACROSS>(first_column, [&](int i, int c, int column) {
      float run[DOWN * ACROSS];
      FK_UNROLL
      for (int n = 0; n < DOWN * ACROSS; ++n) run[n] = state[i + n % DOWN][c + n % ACROSS];
      ::store(&to.at(sequence, head, row(i), column), Pack<Element, DOWN * ACROSS>::of(run));
    });
  }

 private:
  template <int DOWN, int ACROSS, class Visit>
  FK_FUNCTION void for_each_run(int first_column, const Visit& visit) const {
    FK_UNROLL
    for (int i = 0; i < 4 * RUNS; i += DOWN) {
      FK_UNROLL
      for (int c = 0; c < 2; c += ACROSS) {
        const int column = first_column + first + c;
        if (row(i) < KEY_WIDTH && column < VALUE_WIDTH) visit(i, c, column);
      }
    }
  }
};
