// Stands in for narrow_weights.h, where TMA loads the weights as they are.
#pragma once

struct NarrowWeights {
  static constexpr bool ARE_USED = false;
  Index unused;

  template <class Begin, class End>
  FK_FUNCTION void expand(const Problem&, const Tile&, Begin, End) const {}
};
