// Where a vector of 16 bytes lies in a row of so many VECTORS in shared memory. Those of one column
// of eight rows then lie in different banks.
#pragma once

template <int VECTORS>
FK_FUNCTION u32 swizzled_place(u32 row, u32 vector) {
  constexpr u32 SWIZZLE = smaller(VECTORS & -VECTORS, 8);
  return vector / SWIZZLE * SWIZZLE + (vector % SWIZZLE ^ row % 8 / (8 / SWIZZLE));
}
