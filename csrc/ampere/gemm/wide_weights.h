// Weights that are copied as they are.
#pragma once

struct NarrowWeights {
  static constexpr bool ARE_USED = false;

  Index unused;
};

struct WeightCopier : Copier<B_ROWS, B_TRANSPOSED> {
  template <class Params>
  FK_FUNCTION void aim(const Params& p, const Tile& tile, int column) {
    Copier::aim(p.b[tile.weight(column)], tile, tile.weight_row(0), tile.weight_rows(p.problem));
  }
};
