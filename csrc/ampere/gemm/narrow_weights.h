// Weights of 8 or 4 bits. They travel to registers a step ahead, and are expanded from there. It
// offers what wide_weights.h offers.
// Constants: FK_WEIGHTS (the header for their format) and its own in the namespace `narrow`.
#pragma once
#include "ampere/gemm/narrow_format.h"

struct NarrowWeights {
  static constexpr bool ARE_USED = true;

  narrow::Layer layers[WEIGHTS];
  Index group_strides[WEIGHTS];  // Of the scales and the zeros.
  Index weight_strides[WEIGHTS];
};

// Past the edges it reads the last row or vector again. Past K the rows of `a` are zeros.
struct WeightCopier {
  static constexpr int ROW_VECTORS = TILE_K / narrow::VECTOR, TEAMS = THREADS / ROW_VECTORS;
  static constexpr int ITEMS = ceil_div(B_ROWS, TEAMS);

  narrow::Weights::Source sources[ITEMS];
  narrow::Weights held[ITEMS];
  int last_k;

  template <class Params>
  FK_FUNCTION void aim(const Params& p, const Tile& tile, int column) {
    const int weight = tile.weight(column), last_row = tile.weight_rows(p.problem) - 1;
    FK_UNROLL
    for (int i = 0; i < ITEMS; ++i) {
      auto row = p.narrow.layers[weight].row(smaller(tile.weight_row(0) + own_row(i), last_row));
      const Index group = tile.outer * p.narrow.group_strides[weight];
      row.scales += group, row.zeros += group,
          row.weights += tile.outer * p.narrow.weight_strides[weight];
      sources[i] = narrow::Weights::source(row, 0);
    }
    last_k = p.problem.depth - narrow::VECTOR;
    load(tile.first_step * TILE_K);
  }

  FK_FUNCTION void start(Panel<B_ROWS, false>& to, Depth at, int, int, int) {
    FK_UNROLL
    for (int n = 0; n < ITEMS * narrow::VECTOR / 8; ++n) {
      const int i = n % ITEMS, first = n / ITEMS * 8;
      const Pack<T, 8> numbers = eight_numbers(held[i], first);
      if (B_ROWS % TEAMS == 0 || own_row(i) < B_ROWS)
        to.at(own_row(i), (own_k() + first) / 8) = numbers;
    }
    load(at.k + TILE_K);
  }

 private:
  static FK_FUNCTION int own_row(int item) {
    return item * TEAMS + u32(thread_index()) / ROW_VECTORS;
  }
  static FK_FUNCTION int own_k() { return u32(thread_index()) % ROW_VECTORS * narrow::VECTOR; }

  FK_FUNCTION void load(int k) {
    FK_UNROLL
    for (int i = 0; i < ITEMS; ++i)
      held[i] = narrow::Weights::at(sources[i], smaller(k + own_k(), last_k));
  }
};
