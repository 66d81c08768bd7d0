// The gradients of a norm. TEAM threads take every `teams`th row, and keep their sums for the
// weight and the bias in registers. Those are stored as partials, for sum_pieces.cu.
// Constants: T, Incoming, CENTRED, NormAffine, RANK, VECTOR, ITEMS, TEAM, THREADS.
#include "portable/rows.h"
#include "portable/team.h"

struct Params {
  Shape shape;
  Rows<const T> x;
  Rows<const Incoming> incoming;
  Rows<T> of_x;
  GLOBAL float* of_weight;
  GLOBAL float* of_bias;
  Index width;
  NormAffine affine;
};

// One array for each sum, so that one barrier each is enough.
struct Shared {
  float of_warp[4][THREADS / 32];
};

constexpr int VALUES = ITEMS * VECTOR;

FK_FUNCTION int channel(int item) { return (item * TEAM + thread_index() % TEAM) * VECTOR; }

FK_KERNEL(norm_gradients, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int width = p.width;
  const Index teams = Index(block_count()) * (THREADS / TEAM);
  const Index team = Index(block_index()) * (THREADS / TEAM) + thread_index() / TEAM;
  release_successor();
  wait_for_predecessors();

  NormAffine::Loaded<VECTOR> weights[ITEMS] = {};
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) < width) weights[item] = p.affine.load<VECTOR>(channel(item));
  }
  float of_weight[VALUES] = {}, of_bias[VALUES] = {};
  for (Index first = 0; first < p.shape.rows; first += teams) {
    // Spare teams go on with zeros, since every lane takes part in the shuffles.
    const int present = first + team < p.shape.rows ? width : 0;
    const Place place = p.shape.locate(smaller(first + team, p.shape.rows - 1));
    Pack<T, VECTOR> x[ITEMS] = {};
    Pack<Incoming, VECTOR> incoming[ITEMS] = {};
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) >= present) break;
      x[item] = p.x.at(place).load<VECTOR>(channel(item));
      incoming[item] = p.incoming.at(place).load<VECTOR>(channel(item));
    }
    // The mean of `term(item, place in its vector)` over the row.
    const auto mean_of = [&](int which, auto term) {
      float sum = 0.0f;
      FK_UNROLL
      for (int i = 0; i < VALUES; ++i)
        sum += channel(i / VECTOR) < present ? term(i / VECTOR, i % VECTOR) : 0.0f;
      return team_sum<TEAM>(sum, shared.of_warp[which]) / width;
    };
    const float mean = CENTRED ? mean_of(0, [&](int item, int i) { return x[item][i]; }) : 0.0f;
    const auto centred = [&](int item, int i) { return x[item][i] - mean; };
    const auto weighted = [&](int item, int i) {
      return p.affine.weigh(incoming[item][i], weights[item], i);
    };
    const float variance =
        mean_of(1, [&](int item, int i) { return centred(item, i) * centred(item, i); });
    const float scale = inverse_root(variance + p.affine.eps);
    const float along =
        mean_of(2, [&](int item, int i) { return weighted(item, i) * centred(item, i) * scale; });
    const float shift = CENTRED ? mean_of(3, weighted) : 0.0f;

    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) >= present) break;
      float of_x[VECTOR];
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) {
        const float normalised = centred(item, i) * scale;
        of_x[i] = (weighted(item, i) - shift - normalised * along) * scale;
        of_weight[item * VECTOR + i] += incoming[item][i] * normalised;
        of_bias[item * VECTOR + i] += incoming[item][i];
      }
      p.of_x.at(place).store(channel(item), Pack<T, VECTOR>::of(of_x));
    }
  }
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) >= width) break;
    const Index at = team * width + channel(item);
    store(p.of_weight + at, Pack<float, VECTOR>::of(of_weight + item * VECTOR));
    store(p.of_bias + at, Pack<float, VECTOR>::of(of_bias + item * VECTOR));
  }
}
