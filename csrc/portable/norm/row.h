// A row through two stages, each a norm and then an expression of its result and other inputs:
//   sum = first_epilogue_of(first_norm(x), first inputs)    y = epilogue_of(norm(sum), inputs)
// The first stage may lack its norm, or be absent. A norm is affine((x - mean) / sqrt(variance +
// eps)) over the last axis; an RMS norm takes the mean as 0. If it KEEPS a value on the way to y,
// kept_of() is stored too.
//
// TEAM threads share a row and hold it in registers, ITEMS vectors each, so it is read once.
// Constants: In, Sum, Out, Kept, FIRST_STAGE, FIRST_NORM, FirstAffine, FirstInputs, NORM,
// NormAffine, Inputs, KEEPS, RANK, VECTOR, ITEMS, TEAM, and those three functions.
#pragma once
#include "portable/expression/inputs.h"
#include "portable/rows.h"

struct NormRows {
  Shape shape;
  Rows<const In> x;
  Rows<Sum> sum;  // These two are null if nothing else reads them.
  Rows<Out> y;
  Rows<Kept> kept;
  Rows<const void> first_inputs[FirstInputs::SLOTS], inputs[Inputs::SLOTS];
  Index width;
  FirstAffine first_affine;
  NormAffine affine;
};

FK_FUNCTION Index channel(int item) {
  return Index(u32(thread_index()) % TEAM * VECTOR) + item * TEAM * VECTOR;
}

// `finish(item, values)` is given each of the thread's vectors, normalised.
template <Norm KIND, class Element, class Weights, class Team, class Finish>
FK_FUNCTION void normalise(const Pack<Element, VECTOR> (&x)[ITEMS], const Weights& affine,
                           int width, Team& team, Finish finish) {
  float mean = 0.0f, scale = 1.0f;
  float sums[2] = {}, squares[2] = {};  // Two each, so that an addition need not wait for the last.
  if constexpr (KIND == Norm::layer) {
    FK_UNROLL
    for (int i = 0; i < ITEMS * VECTOR; ++i) sums[i % 2] += x[i / VECTOR][i % VECTOR];
    mean = team.sum(sums[0] + sums[1]) / width;
  }
  if constexpr (KIND != Norm::none) {
    FK_UNROLL
    for (int i = 0; i < ITEMS * VECTOR; ++i) {
      const float centred = x[i / VECTOR][i % VECTOR] - mean;
      if (KIND == Norm::rms || channel(i / VECTOR) < width) squares[i % 2] += centred * centred;
    }
    scale = inverse_root(team.sum(squares[0] + squares[1]) / width + affine.eps);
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

template <class Result, class Team>
FK_FUNCTION void first_stage(Pack<Result, VECTOR> (&sum)[ITEMS], const NormRows& p,
                             const RowAt& row, Team& team) {
  if constexpr (FIRST_STAGE) {
    Pack<In, VECTOR> x[ITEMS] = {};
    InputValues<FirstInputs, VECTOR> inputs[ITEMS];
    load_row(x, p.x.at(row.place), p.width);
    load_all(inputs, p.first_inputs, row, p.width);
    normalise<FIRST_NORM>(x, p.first_affine, p.width, team, [&](int item, float* values) {
      const auto function = [](float y, const float* in) { return first_epilogue_of(y, in); };
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) values[i] = inputs[item].apply(function, values[i], i);
      sum[item] = Pack<Result, VECTOR>::of(values);
    });
  } else {
    load_row(sum, p.x.at(row.place), p.width);
  }
}

// `team.sum(x)` adds over the row's threads. A spare team repeats a row and `stores` nothing, since
// every lane takes part in the shuffles. `finish(item, vector)` is given the thread's part of y.
template <class Team, class Finish>
FK_FUNCTION void norm_row(const NormRows& p, const RowAt& row, bool stores, Team& team,
                          Finish finish) {
  const int width = p.width;
  // With one vector for each thread only latency counts, so no load waits for the statistics.
  InputValues<Inputs, VECTOR> inputs[ITEMS];
  if (ITEMS == 1) load_all(inputs, p.inputs, row, width);
  Pack<Sum, VECTOR> sum[ITEMS] = {};
  first_stage(sum, p, row, team);
  FK_UNROLL
  for (int item = 0; FIRST_STAGE && item < ITEMS; ++item) {
    if (p.sum.data && stores && channel(item) < width)
      p.sum.at(row.place).store(channel(item), sum[item]);
  }

  normalise<NORM>(sum, p.affine, width, team, [&](int item, float* values) {
    if (ITEMS > 1) inputs[item].load(p.inputs, row, channel(item), width);
    const auto keep = [](float x, const float* in) { return kept_of(x, in); };
    const auto complete = [](float x, const float* in) { return epilogue_of(x, in); };
    float kept[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      kept[i] = inputs[item].apply(keep, values[i], i);
      values[i] = inputs[item].apply(complete, values[i], i);
    }
    if (KEEPS && stores) p.kept.at(row.place).store(channel(item), Pack<Kept, VECTOR>::of(kept));
    finish(item, Pack<Out, VECTOR>::of(values));
  });
}
