// (a, b) -> (a cos_a - b sin_a, b cos_b + a sin_b) for each pair in the first ROTATED channels of
// a row. The other channels are copied.
//
// A thread turns VECTOR pairs, or copies VECTOR channels.
// Constants: In, Out, Table, RANK, WIDTH, ROTATED, ADJACENT_IN, ADJACENT_OUT, FULL_TABLES, VECTOR,
// THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const In> x;
  Rows<const Table> cos;
  Rows<const Table> sin;
  Rows<Out> y;
};

constexpr int PAIRS = ROTATED / 2;
constexpr int THREADS_PER_ROW = (WIDTH - PAIRS) / VECTOR;
static_assert(PAIRS % VECTOR == 0 && WIDTH % VECTOR == 0);

// VECTOR pairs, as the two vectors of a row that hold them.
template <bool ADJACENT>
struct Pairs {
  float values[2 * VECTOR];

  static FK_FUNCTION int channel(int pair, int vector) {
    return ADJACENT ? 2 * pair + vector * VECTOR : pair + vector * PAIRS;
  }
  FK_FUNCTION float& member(int i, int which) {
    return values[ADJACENT ? 2 * i + which : which * VECTOR + i];
  }
};

template <bool FULL, class T>
FK_FUNCTION Pairs<ADJACENT_IN && FULL> load_pairs(const Row<const T>& row, int pair) {
  Pairs<ADJACENT_IN && FULL> pairs;
  FK_UNROLL
  for (int vector = 0; vector < 2; ++vector) {
    const auto pack = row.template load<VECTOR>(FULL ? pairs.channel(pair, vector) : pair);
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) pairs.values[vector * VECTOR + i] = pack[i];
  }
  return pairs;
}

FK_KERNEL(rotary, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (item / THREADS_PER_ROW >= p.shape.rows) return;
  const Place place = p.shape.locate(item / THREADS_PER_ROW);
  const int pair = item % THREADS_PER_ROW * VECTOR;

  if (pair >= PAIRS) {
    const auto rest = p.x.at(place).load<VECTOR>(pair + PAIRS);
    float values[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) values[i] = rest[i];
    p.y.at(place).store(pair + PAIRS, Pack<Out, VECTOR>::of(values));
    return;
  }

  auto x = load_pairs<true>(p.x.at(place), pair);
  auto cos = load_pairs<FULL_TABLES>(p.cos.at(place), pair);
  auto sin = load_pairs<FULL_TABLES>(p.sin.at(place), pair);
  Pairs<ADJACENT_OUT> y;
  FK_UNROLL
  for (int i = 0; i < VECTOR; ++i) {
    y.member(i, 0) = x.member(i, 0) * cos.member(i, 0) - x.member(i, 1) * sin.member(i, 0);
    y.member(i, 1) = x.member(i, 1) * cos.member(i, 1) + x.member(i, 0) * sin.member(i, 1);
  }
  FK_UNROLL
  for (int vector = 0; vector < 2; ++vector) {
    p.y.at(place).store(y.channel(pair, vector), Pack<Out, VECTOR>::of(y.values + vector * VECTOR));
  }
}
