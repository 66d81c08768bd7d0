// The tile GEMMs of portable/tiles.h on SIMD-group matrices, in float32 for every dtype.
//
// Of an 8 x 8 matrix, bits 4, 2 and 1 of a lane's index choose its row, and bits 3 and 0 its pair
// of columns. That is a fragment of mma() with the lanes in another order. Apple does not document
// the layout, but its own MLX relies on it.
#pragma once

constexpr bool PRODUCTS_SETTLED = false;

template <int COLUMNS>
FK_FUNCTION void add_products(float* accumulators, SHARED const StagedRow* a,
                              SHARED const StagedRow* b, int lane) {
  const int row = lane / 16 * 4 + lane / 2 % 4, column = lane / 8 % 2 * 4 + lane % 2 * 2;
  FK_UNROLL
  for (int k = 0; k < STAGED_K; k += 8) {
    const auto upper = load<2>(a[row].at + k + column), lower = load<2>(a[row + 8].at + k + column);
    const float left[2][2] = {{upper[0], upper[1]}, {lower[0], lower[1]}};
    FK_UNROLL
    for (int j = 0; j < COLUMNS; j += 8) {
      const float right[2] = {to_float(b[j + column].at[k + row]),
                              to_float(b[j + column + 1].at[k + row])};
      multiply_8x8(accumulators + j / 2, left[0], right);
      multiply_8x8(accumulators + j / 2 + 2, left[1], right);
    }
  }
}

FK_FUNCTION float settled(float sum) {
  const int g = thread_index() % 32 / 4, t = thread_index() % 4;
  return shuffle(sum, g / 4 * 16 + t / 2 * 8 + g % 4 * 2 + t % 2);
}
