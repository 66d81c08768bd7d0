// The gradients of a norm, from that of its result, which is first_epilogue_of(incoming, first
// inputs) rounded to Sum. That of x goes through epilogue_of(), and if it KEEPS a value on the way,
// kept_of() is stored too.
//
// TEAM threads take every `teams`th row, and keep their sums for the weight and the bias in
// registers. Each block stores those as one partial, for sum_pieces.cu.
// Constants: T, In, Sum, Out, Kept, FirstInputs, Inputs, KEEPS, those three functions, CENTRED,
// OF_WEIGHT, OF_BIAS, NormAffine, RANK, VECTOR, ITEMS, TEAM, THREADS, RESIDENT (blocks).
#include "portable/expression/inputs.h"
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> x;
  Rows<const In> incoming;
  Rows<Sum> sum;  // These two are null if nothing reads them.
  Rows<Out> of_x;
  Rows<Kept> kept;
  Rows<const void> first_inputs[FirstInputs::SLOTS], inputs[Inputs::SLOTS];
  GLOBAL float* of_weight;
  GLOBAL float* of_bias;
  Index width;
  NormAffine affine;
};

constexpr int VALUES = ITEMS * VECTOR, TEAMS = THREADS / TEAM, TEAM_WARPS = ceil_div(TEAM, 32);

struct Shared {
  float of_warp[2][3][THREADS / 32];  // Each reduction takes the other copy: one barrier is enough.
  float of_thread[THREADS][VECTOR];
};

FK_FUNCTION int channel(int item) { return (item * TEAM + u32(thread_index()) % TEAM) * VECTOR; }

// Turns each of the thread's sums into its team's.
template <int N>
FK_FUNCTION void add_over_team(float (&sums)[N], SHARED Shared& shared, int copy) {
  FK_UNROLL
  for (int n = 0; n < N; ++n) {
    sums[n] = lane_sum<smaller(TEAM, 32)>(sums[n]);
    if (TEAM > 32 && thread_index() % 32 == 0)
      shared.of_warp[copy][n][thread_index() / 32] = sums[n];
  }
  if constexpr (TEAM > 32) {
    barrier();
    FK_UNROLL
    for (int n = 0; n < N; ++n) {
      const int warp = thread_index() / TEAM * TEAM_WARPS + thread_index() % TEAM_WARPS;
      sums[n] = lane_sum<TEAM_WARPS>(shared.of_warp[copy][n][warp]);
    }
  }
}

FK_FUNCTION void store_partial(GLOBAL float* partials, const float (&sums)[VALUES], int width,
                               SHARED Shared& shared) {
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    float total[VECTOR];
    if (TEAMS > 1) barrier();
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      total[i] = sums[item * VECTOR + i];
      if (TEAMS > 1) shared.of_thread[thread_index()][i] = total[i];
    }
    if (TEAMS > 1) barrier();
    if (thread_index() >= TEAM || channel(item) >= width) continue;
    for (int team = 1; team < TEAMS; ++team) {
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i)
        total[i] += shared.of_thread[team * TEAM + thread_index()][i];
    }
    store(partials + Index(block_index()) * width + channel(item), Pack<float, VECTOR>::of(total));
  }
}

FK_KERNEL(norm_gradients, THREADS, RESIDENT) {
  FK_SHARED(Shared, shared);
  const int width = p.width;
  const Index rows = p.shape.rows;
  release_successor();
  wait_for_predecessors();

  float of_weight[VALUES] = {}, of_bias[VALUES] = {};
  int copy = 0;
  for (Index first = Index(block_index()) * TEAMS; first < rows; first += block_count() * TEAMS) {
    // Spare teams go on with zeros, since every lane takes part in the shuffles.
    const Index row = first + thread_index() / TEAM;
    const int present = row < rows ? width : 0;
    const RowAt at = {p.shape.locate(rows - 1 - smaller(row, rows - 1))};  // The last are in L2.
    Pack<T, VECTOR> x[ITEMS] = {};
    Pack<In, VECTOR> given[ITEMS] = {};
    InputValues<FirstInputs, VECTOR> first_inputs[ITEMS];
    InputValues<Inputs, VECTOR> inputs[ITEMS];
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) >= present) continue;
      x[item] = p.x.at(at.place).load<VECTOR>(channel(item));
      given[item] = p.incoming.at(at.place).load<VECTOR>(channel(item));
      first_inputs[item].load(p.first_inputs, at, channel(item), width);
      inputs[item].load(p.inputs, at, channel(item), width);
    }

    float mean[1] = {};
    if constexpr (CENTRED) {
      FK_UNROLL
      for (int n = 0; n < VALUES; ++n) mean[0] += x[n / VECTOR][n % VECTOR];
      add_over_team(mean, shared, copy ^= 1);
      mean[0] /= width;
    }
    Pack<Sum, VECTOR> incoming[ITEMS] = {};
    float weighted[VALUES] = {}, sums[3] = {};  // Of the squares, along the row, and of `weighted`.
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) >= present) continue;
      const auto weights = p.affine.load<VECTOR>(channel(item));
      const auto function = [](float y, const float* in) { return first_epilogue_of(y, in); };
      float values[VECTOR];
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i)
        values[i] = first_inputs[item].apply(function, given[item][i], i);
      incoming[item] = Pack<Sum, VECTOR>::of(values);
      if (p.sum.data) p.sum.at(at.place).store(channel(item), incoming[item]);
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) {
        const float centred = x[item][i] - mean[0];
        const float slope = weighted[item * VECTOR + i] =
            p.affine.weigh(incoming[item][i], weights, i);
        sums[0] += centred * centred, sums[1] += slope * centred, sums[2] += slope;
      }
    }
    add_over_team(sums, shared, copy ^= 1);
    const float scale = inverse_root(sums[0] / width + p.affine.eps);
    const float along = sums[1] / width * scale, shift = CENTRED ? sums[2] / width : 0.0f;

    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) >= present) continue;
      const auto keep = [](float y, const float* in) { return kept_of(y, in); };
      const auto finish = [](float y, const float* in) { return epilogue_of(y, in); };
      float kept[VECTOR], of_x[VECTOR];
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) {
        const float normalised = (x[item][i] - mean[0]) * scale;
        const float gradient = (weighted[item * VECTOR + i] - shift - normalised * along) * scale;
        kept[i] = inputs[item].apply(keep, gradient, i);
        of_x[i] = inputs[item].apply(finish, gradient, i);
        of_weight[item * VECTOR + i] += incoming[item][i] * normalised;
        of_bias[item * VECTOR + i] += incoming[item][i];
      }
      if (KEEPS) p.kept.at(at.place).store(channel(item), Pack<Kept, VECTOR>::of(kept));
      if (p.of_x.data) p.of_x.at(at.place).store(channel(item), Pack<Out, VECTOR>::of(of_x));
    }
  }
  if (OF_WEIGHT) store_partial(p.of_weight, of_weight, width, shared);
  if (OF_BIAS) store_partial(p.of_bias, of_bias, width, shared);
}
