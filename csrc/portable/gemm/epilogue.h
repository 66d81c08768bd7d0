// What becomes of a GEMM's accumulators: y = epilogue_of(x, inputs), where x is one of
//   activation_of(accumulator + bias)
//   activation_of(first accumulator + its bias, second accumulator + its bias)     if GATED
//   the accumulator, once ampere/gemm/rotation.h has added the bias and done RoPE  if HEAD_WIDTH
//
// Constants: BIASED, HEAD_WIDTH, PAIRED (y and the biases move two columns at a time), and those
// of the headers.
#pragma once
#include "portable/gemm/problem.h"

// A lane's share of 16 rows of a tile: a fragment of mma() for each 8 columns.
using Accumulators = float[TILE_N / 2];

struct Fragment {
  float at[4];
};

struct Pair {
  float at[2];
};

template <class Element>
FK_FUNCTION Pair load_pair(const Row<const Element>& row, int column, int columns) {
  if constexpr (PAIRED) {
    const auto pack = row.template load<2>(smaller(column, columns - 2));
    return {pack[0], pack[1]};
  } else {
    const auto one = [&](int i) {
      return row.template load<1>(smaller(column + i, columns - 1))[0];
    };
    return {one(0), one(1)};
  }
}

// The biases of a tile, spread over the lanes of a warp so that they can be loaded early.
struct Biases {
  static constexpr int PAIRS = (TILE_N + 63) / 64;
  Pair pairs[PAIRS] = {};

  FK_FUNCTION Biases(const Problem& p, const Tile& tile, int lane) {
    FK_UNROLL
    for (int i = 0; BIASED && i < PAIRS; ++i) {
      const int column = (64 * i + 2 * lane) % TILE_N;
      const Matrices<const Bias>& bias = p.biases[tile.weight(column)];
      if (WEIGHTS > 1 && !bias.data) continue;
      const Row<const Bias> row = {bias.data + tile.outer * bias.outer_stride, bias.step};
      pairs[i] = load_pair(row, tile.weight_row(column), tile.weight_rows(p));
    }
  }

  // For this lane's two columns of a fragment.
  FK_FUNCTION Pair of(int fragment, int lane) const {
    const Pair& held = pairs[fragment / 8];
    const int holder = fragment % 8 * 4 + lane % 4;
    return {shuffle(held.at[0], holder), shuffle(held.at[1], holder)};
  }
};

FK_FUNCTION Fragment biased(const Accumulators& accumulators, const Biases& biases, int index,
                            int lane) {
  constexpr bool LACKS_BIAS = BIASED && HEAD_WIDTH == 0;
  const Pair bias = LACKS_BIAS ? biases.of(index, lane) : Pair{};
  Fragment x;
  FK_UNROLL
  for (int i = 0; i < 4; ++i)
    x.at[i] =
        LACKS_BIAS ? accumulators[4 * index + i] + bias.at[i % 2] : accumulators[4 * index + i];
  return x;
}

// A lane's two columns give one result, so two fragments make one. Of a row's eight results, lane
// t of four has numbers t and 4 + t, and trades them for 2t and 2t + 1.
FK_FUNCTION Fragment interleaved(const Fragment& left, const Fragment& right, int lane) {
  const bool odd = lane % 2, late = lane % 4 >= 2;
  const int giver = lane / 4 * 4 + odd * 2 + late;
  Fragment y;
  FK_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const float low = activation_of(left.at[i], left.at[i + 1]);
    const float high = activation_of(right.at[i], right.at[i + 1]);
    const float a = shuffle(odd ? high : low, giver), b = shuffle(odd ? low : high, giver ^ 1);
    y.at[i] = late ? b : a, y.at[i + 1] = late ? a : b;
  }
  return y;
}

// One fragment of the output, up to its activation.
FK_FUNCTION Fragment activated(const Accumulators& accumulators, const Biases& biases, int index,
                               int lane) {
  const auto fragment = [&](int i) { return biased(accumulators, biases, i, lane); };
  if constexpr (INTERLEAVED) return interleaved(fragment(2 * index), fragment(2 * index + 1), lane);
  Fragment y = fragment(index);
  const Fragment up = GATED ? fragment(index + OUTPUT_COLUMNS / 8) : y;
  FK_UNROLL
  for (int i = 0; i < 4; ++i) y.at[i] = activation_of(y.at[i], up.at[i]);
  return y;
}

// The whole epilogue of a warp's 16 rows. `store(row, column, pair)` takes a lane's results.
// Several fragments load their inputs together, since a load could not pass an earlier store.
template <class Store>
FK_FUNCTION void finish_rows(const Problem& p, const Tile& tile, int first_row, int lane,
                             const Accumulators& accumulators, const Biases& biases, Store store) {
  constexpr int FRAGMENTS = OUTPUT_COLUMNS / 8;
  constexpr int AT_ONCE =
      smaller(FRAGMENTS & -FRAGMENTS, Inputs::COUNT > 2 ? 1 : 4 / Inputs::SLOTS);
  const int columns = p.parts[tile.part].columns;
  InputValues<Inputs, 2> inputs[AT_ONCE][2];
  FK_UNROLL
  for (int index = 0; index < FRAGMENTS; ++index) {
    const int column = tile.column + 8 * index + lane % 4 * 2;
    FK_UNROLL
    for (int n = 0; index % AT_ONCE == 0 && n < 2 * AT_ONCE; ++n) {
      const int row = smaller(first_row + lane / 4 + n % 2 * 8, tile.end_row - 1);
      inputs[n / 2][n % 2].load(p.epilogue.inputs, RowIndex{tile.outer, tile.inner, row},
                                column + n / 2 * 8, columns);
    }
    Fragment values = activated(accumulators, biases, index, lane);
    FK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane / 4 + 8 * half;
      const InputValues<Inputs, 2>& own = inputs[index % AT_ONCE][half];
      const bool present = row < tile.end_row && column < columns;
      Pair pair;
      FK_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (KEEPS && present && column + i < columns) {
          p.epilogue.kept[row * p.epilogue.kept_stride + column + i] =
              from_float<Kept>(kept(values.at[2 * half + i], own, i));
        }
        pair.at[i] = finished(values.at[2 * half + i], own, i);
      }
      if (present) store(row, column, pair);
    }
  }
}

// The same, stored from registers.
FK_FUNCTION void store_directly(const Problem& p, const Tile& tile, int first_row, int lane,
                                const Accumulators& accumulators, const Biases& biases) {
  finish_rows(p, tile, first_row, lane, accumulators, biases, [&](int row, int column, Pair pair) {
    const Row<Out> y = p.parts[tile.part].y.at(tile, tile.split, row);
    y.store(column, Pack<Out, 1 + PAIRED>::of(pair.at));
    if (!PAIRED && column + 1 < p.parts[tile.part].columns)
      y.store(column + 1, Pack<Out, 1>::of(pair.at + 1));
  });
}
