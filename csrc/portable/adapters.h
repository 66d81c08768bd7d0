// The adapters of one weight, each of which adds `scale * low up^T` to its products.
// Constants: ADAPTERS (the most that a weight has), MOST_RANK, Low, RANK_VECTOR and UP_VECTOR (4 if
// the rows of `low`, or of `up`, are whole vectors).
#pragma once

struct Adapter {
  GLOBAL const Low *low, *up;
  Index low_stride, up_stride, up_step;
  Index rank;  // 0 if there is no such adapter.
  Real scale;

  FK_FUNCTION Row<const Low> low_row(Index row) const { return {low + row * low_stride, 1}; }
  FK_FUNCTION Row<const Low> up_row(Index output) const {
    return {up + output * up_stride, up_step};
  }

  // Four numbers from `k` on, which are zeros past the rank.
  template <int LOADED>
  struct Quad {
    Pack<Low, LOADED> parts[4 / LOADED] = {};

    FK_FUNCTION void load(const Row<const Low>& row, int k, int rank) {
      FK_UNROLL
      for (int i = 0; i < 4; i += LOADED) {
        if (k + i < rank) parts[i / LOADED] = row.load<LOADED>(k + i);
      }
    }

    FK_FUNCTION float operator[](int i) const { return parts[i / LOADED][i % LOADED]; }
  };
};

struct Adapters {
  Adapter each[ADAPTERS ? ADAPTERS : 1];

  FK_FUNCTION void prefetch_output(Index output) const {
    FK_UNROLL
    for (int n = 0; n < ADAPTERS; ++n) {
      if (each[n].rank) prefetch_line(each[n].up_row(output).data);
    }
  }

  // What they add to one result, on scalar units.
  FK_FUNCTION float term(Index row, Index output) const {
    float total = 0.0f;
    FK_UNROLL
    for (int n = 0; n < ADAPTERS; ++n) {
      float sum = 0.0f;
      FK_UNROLL
      for (int k = 0; k < MOST_RANK; k += 4) {
        Adapter::Quad<RANK_VECTOR> low;
        Adapter::Quad<UP_VECTOR> up;
        low.load(each[n].low_row(row), k, each[n].rank);
        up.load(each[n].up_row(output), k, each[n].rank);
        FK_UNROLL
        for (int i = 0; i < 4; ++i) sum += low[i] * up[i];
      }
      total += sum * each[n].scale;
    }
    return total;
  }
};
