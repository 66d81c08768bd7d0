// Which channels of a row a thread has: VECTOR pairs from `pair` on, or past the last pair, up to
// two vectors of the channels that are only copied.
// Constants: WIDTH, ROTATED, LAST (the rotated channels end the row), VECTOR, TEAM, REPEATS.
#pragma once
#include "portable/rows.h"

constexpr int PAIRS = ROTATED / 2;
constexpr int COPIED = WIDTH - ROTATED;
constexpr int COPIED_FIRST =
    (COPIED + 2 * VECTOR - 1) / (2 * VECTOR) * VECTOR;  // By first vectors.
static_assert(PAIRS % VECTOR == 0 && WIDTH % VECTOR == 0);

FK_FUNCTION bool has_vector(int pair, int vector) {
  if (2 * TEAM * VECTOR == WIDTH || pair < PAIRS) return true;
  return pair - PAIRS < (vector ? COPIED - COPIED_FIRST : COPIED_FIRST);
}

// Where a vector starts among the rotated channels.
template <bool ADJACENT>
FK_FUNCTION int rotated_channel(int pair, int vector) {
  return ADJACENT ? 2 * pair + vector * VECTOR : pair + vector * PAIRS;
}

template <bool ADJACENT>
FK_FUNCTION int channel_of(int pair, int vector) {
  if (COPIED && pair >= PAIRS) return (LAST ? 0 : ROTATED) + pair - PAIRS + vector * COPIED_FIRST;
  return (LAST ? COPIED : 0) + rotated_channel<ADJACENT>(pair, vector);
}

// A thread's two vectors.
template <bool ADJACENT>
struct Pairs {
  float values[2 * VECTOR] = {};

  FK_FUNCTION float& member(int i, int which) {
    return values[ADJACENT ? 2 * i + which : which * VECTOR + i];
  }

  template <class T>
  FK_FUNCTION void set(int vector, const Pack<T, VECTOR>& pack) {
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) values[vector * VECTOR + i] = pack[i];
  }
};

// A thread has REPEATS rows of a tensor, such as heads of one token, with the same angles.
template <class T>
struct RepeatedRows {
  Rows<T> first;
  Index stride;

  FK_FUNCTION Row<T> at(const Place& place, int repeat) const {
    const Row<T> row = first.at(place);
    return {row.data + repeat * stride, row.step};
  }
};
