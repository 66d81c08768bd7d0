// Stands in for narrow_weights.h, where TMA loads the weights as they are.
#pragma once

struct NarrowWeights {
  static constexpr bool ARE_USED = false;

  struct Shared {};
  struct Barriers {
    FK_FUNCTION void initialise() {}
  };

  Index unused;

  template <class... Unused>
  FK_FUNCTION void expand(const Unused&...) const {}
};
