// Two stages, each a norm and then an expression of its result and other inputs:
//   sum = first_epilogue_of(first_norm(x), first inputs)    y = epilogue_of(norm(sum), inputs)
// The first stage may lack its norm, or be absent. A norm is affine((x - mean) / sqrt(variance +
// eps)) over the last axis; an RMS norm takes the mean as 0. If it KEEPS a value on the way to y,
// kept_of() is stored too. With a QUANTISED_BLOCK, y is also quantised, in blocks of so many
// channels.
//
// TEAM threads share a row and hold it in registers, ITEMS vectors each, so it is read once.
// Constants: In, Sum, Out, Kept, FIRST_STAGE, FIRST_NORM, FirstAffine, FirstInputs, NORM,
// NormAffine, Inputs, KEEPS, RANK, VECTOR, ITEMS, TEAM, THREADS, QUANTISED_BLOCK, FP4,
// POWER_OF_TWO, and those three functions.
#include "portable/expression/inputs.h"
#include "portable/quantised.h"
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const In> x;
  Rows<Sum> sum;  // These two are null if nothing else reads them.
  Rows<Out> y;
  Rows<Kept> kept;
  Rows<u8> values;
  Rows<float> scales;
  Rows<const void> first_inputs[FirstInputs::SLOTS], inputs[Inputs::SLOTS];
  Index width;
  FirstAffine first_affine;
  NormAffine affine;
  Scaling scaling;
};

static_assert(THREADS % TEAM == 0 && (TEAM <= 32 || TEAM == THREADS));

// One array for each sum, so that one barrier each is enough.
using WarpSums = float[2][THREADS / 32];

struct Shared {
  WarpSums of_norm[2];
  float amaxes[THREADS / 32];
};

FK_FUNCTION int channel(int item) { return (item * TEAM + thread_index() % TEAM) * VECTOR; }

struct RowAt {
  Place place;

  template <int>
  FK_FUNCTION Index offset(const Rows<const void>& x) const {
    return x.offset(place);
  }
};

// `finish(item, values)` is given each of the thread's vectors, normalised.
template <Norm KIND, class Element, class Weights, class Finish>
FK_FUNCTION void normalise(const Pack<Element, VECTOR> (&x)[ITEMS], const Weights& affine,
                           int width, SHARED WarpSums& sums, Finish finish) {
  float mean = 0.0f, squares = 0.0f, scale = 1.0f;
  if constexpr (KIND == Norm::layer) {
    FK_UNROLL
    for (int i = 0; i < ITEMS * VECTOR; ++i) mean += x[i / VECTOR][i % VECTOR];
    mean = team_sum<TEAM>(mean, sums[0]) / width;
  }
  if constexpr (KIND != Norm::none) {
    FK_UNROLL
    for (int i = 0; i < ITEMS * VECTOR; ++i) {
      const float centred = x[i / VECTOR][i % VECTOR] - mean;
      if (KIND == Norm::rms || channel(i / VECTOR) < width) squares += centred * centred;
    }
    scale = inverse_root(team_sum<TEAM>(squares, sums[1]) / width + affine.eps);
  }
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) >= width) break;
    const auto weights = affine.template load<VECTOR>(channel(item));
    float values[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i)
      values[i] = affine.apply((x[item][i] - mean) * scale, weights, i);
    finish(item, values);
  }
}

template <class List>
FK_FUNCTION void load_all(InputValues<List, VECTOR> (&values)[ITEMS],
                          const Rows<const void>* inputs, const RowAt& row, int width) {
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) < width) values[item].load(inputs, row, channel(item), width);
  }
}

template <class Element>
FK_FUNCTION void load_row(Pack<Element, VECTOR> (&x)[ITEMS], const Row<const Element>& row,
                          int width) {
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if (channel(item) < width) x[item] = row.template load<VECTOR>(channel(item));
  }
}

template <class Result>
FK_FUNCTION void first_stage(Pack<Result, VECTOR> (&sum)[ITEMS], const Params& p, const RowAt& row,
                             SHARED WarpSums& sums) {
  if constexpr (FIRST_STAGE) {
    Pack<In, VECTOR> x[ITEMS] = {};
    InputValues<FirstInputs, VECTOR> inputs[ITEMS];
    load_row(x, p.x.at(row.place), p.width);
    load_all(inputs, p.first_inputs, row, p.width);
    normalise<FIRST_NORM>(x, p.first_affine, p.width, sums, [&](int item, float* values) {
      const auto function = [](float y, const float* in) { return first_epilogue_of(y, in); };
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) values[i] = inputs[item].apply(function, values[i], i);
      sum[item] = Pack<Result, VECTOR>::of(values);
    });
  } else {
    load_row(sum, p.x.at(row.place), p.width);
  }
}

// A block is either the whole row, or one vector each of some neighbouring lanes.
template <int BLOCK, int N>
FK_FUNCTION void quantise(const Pack<Out, N> (&y)[ITEMS], const Row<u8>& values,
                          const Row<float>& scales, const Scaling& scaling, int width,
                          SHARED float* of_warp) {
  constexpr bool WHOLE = BLOCK >= ITEMS * TEAM * VECTOR;
  constexpr int LANES = WHOLE ? TEAM : BLOCK / VECTOR, TOGETHER = WHOLE ? ITEMS : 1;
  FK_UNROLL
  for (int first = 0; first < ITEMS; first += TOGETHER) {
    float amax = 0.0f;
    FK_UNROLL
    for (int item = first; item < first + TOGETHER; ++item) amax = amax_of(amax, y[item]);
    const float scale = scaling.scale(team_amax<LANES>(amax, of_warp)), inverse = 1.0f / scale;
    if (channel(first) % BLOCK == 0 && channel(first) < width)
      scales.data[channel(first) / BLOCK * scales.step] = scale;
    FK_UNROLL
    for (int item = first; item < first + TOGETHER; ++item) {
      const auto scaled = [&](int i) { return y[item][i] * inverse; };
      Quantised<N>::of(scaled).template store<true>(values, channel(item), width);
    }
  }
}

FK_KERNEL(norm_rows, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int width = p.width;
  const Index row = Index(block_from_end()) * (THREADS / TEAM) + thread_index() / TEAM;
  // Spare teams repeat the last row, since every lane takes part in the shuffles.
  const Place place = p.shape.locate(smaller(row, p.shape.rows - 1));
  const auto store_row = [&](const auto& to, const auto& vectors) {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (channel(item) < width && row < p.shape.rows)
        to.at(place).store(channel(item), vectors[item]);
    }
  };
  release_successor();
  wait_for_predecessors();

  // With one vector for each thread only latency counts, so no load waits for the statistics.
  InputValues<Inputs, VECTOR> inputs[ITEMS];
  if (ITEMS == 1) load_all(inputs, p.inputs, RowAt{place}, width);
  Pack<Sum, VECTOR> sum[ITEMS] = {};
  first_stage(sum, p, RowAt{place}, shared.of_norm[0]);
  if (FIRST_STAGE && p.sum.data) store_row(p.sum, sum);

  Pack<Out, VECTOR> y[ITEMS] = {};
  normalise<NORM>(sum, p.affine, width, shared.of_norm[1], [&](int item, float* values) {
    if (ITEMS > 1) inputs[item].load(p.inputs, RowAt{place}, channel(item), width);
    const auto keep = [](float x, const float* in) { return kept_of(x, in); };
    const auto finish = [](float x, const float* in) { return epilogue_of(x, in); };
    float kept[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      kept[i] = inputs[item].apply(keep, values[i], i);
      values[i] = inputs[item].apply(finish, values[i], i);
    }
    if (KEEPS && row < p.shape.rows)
      p.kept.at(place).store(channel(item), Pack<Kept, VECTOR>::of(kept));
    y[item] = Pack<Out, VECTOR>::of(values);
  });
  if (!QUANTISED_BLOCK || p.y.data) store_row(p.y, y);
  if constexpr (QUANTISED_BLOCK > 0) {
    quantise<QUANTISED_BLOCK>(y, p.values.at(place), p.scales.at(place), p.scaling,
                              row < p.shape.rows ? width : 0, shared.amaxes);
  }
}
