// The tile GEMMs of portable/tiles.h on CDNA's matrix cores. A wave multiplies for both its warps.
//
// An MFMA adds x[16 x 16] y[16 x 16]^T to d. Lane l gives four k's of row l % 16 of x and of y, and
// holds d[l / 16 * 4 + i][l % 16]. With the right rows of b as x and of a as y, what it holds is
// what one lane of a fragment of mma() should: only the lanes are in another order.
#pragma once

constexpr bool PRODUCTS_SETTLED = false;

typedef float Floats __attribute__((vector_size(16)));
typedef _Float16 Halves __attribute__((vector_size(8)));
typedef short Shorts __attribute__((vector_size(8)));

template <class Element>
FK_FUNCTION Floats mfma(const Pack<Element, 4>& x, const Pack<Element, 4>& y, Floats d) {
  if constexpr (is_same<Element, f16>) {
    return __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, x),
                                                 __builtin_bit_cast(Halves, y), d, 0, 0, 0);
  } else if constexpr (is_same<Element, bf16>) {
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Shorts, x),
                                                     __builtin_bit_cast(Shorts, y), d, 0, 0, 0);
  } else {
    FK_UNROLL  // This one takes a single k from each lane, in full float32.
    for (int i = 0; i < 4; ++i) d = __builtin_amdgcn_mfma_f32_16x16x4f32(x[i], y[i], d, 0, 0, 0);
    return d;
  }
}

template <int COLUMNS>
FK_FUNCTION void add_products(float* accumulators, const StagedRow* a, const StagedRow* b, int) {
  static_assert(COLUMNS % 16 == 0 && THREADS % WAVE == 0);
  const int lane = thread_index() % WAVE, i = lane % 16;
  const StagedRow* a_row = a - lane / 32 * 16 + i / 8 * 16 + i % 8;
  const StagedRow* b_row = b + i / 2 % 2 * 8 + i / 4 * 2 + i % 2;
  FK_UNROLL
  for (int step = 0; step < STAGED_K; step += 16) {
    const int k = step + lane / 16 * 4;
    const Pack<T, 4> rows[2] = {load<4>(a_row[0].at + k), load<4>(a_row[8].at + k)};
    FK_UNROLL
    for (int column = 0; column < COLUMNS; column += 16) {
      const Pack<T, 4> columns = load<4>(b_row[column].at + k);
      FK_UNROLL
      for (int half = 0; half < 2; ++half) {
        float* mine = accumulators + column / 2 + 2 * half;
        const Floats d = mfma(columns, rows[half], Floats{mine[0], mine[1], mine[4], mine[5]});
        mine[0] = d[0], mine[1] = d[1], mine[4] = d[2], mine[5] = d[3];
      }
    }
  }
}

FK_FUNCTION float settled(float sum) {
  const int lane = thread_index() % WAVE;
  return __shfl(sum, lane % 4 * 16 + lane / 4, WAVE);
}
