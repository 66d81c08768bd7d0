// GEMMs of tiles in shared memory, with a K of 32, for any dtype and any strides.
// Constants: T, THREADS, TENSOR_CORES.
#pragma once

constexpr int STAGED_K = 32;

// Padded against bank conflicts.
struct alignas(16) StagedRow {
  T at[STAGED_K + 16 / sizeof(T)];
};

// What is left of a matrix from a tile's corner on. Beyond it are zeros.
template <class Element>
struct Remainder {
  GLOBAL const Element* data;
  Index row_stride, depth_stride;
  int rows, depth;
};

// A block's copy of a tile through its registers, in vectors along K or ACROSS it.
template <int ROWS, int VECTOR, bool ACROSS>
struct Loader {
  static constexpr int ITEMS = ROWS * STAGED_K / VECTOR / THREADS;
  static_assert(ITEMS * VECTOR * THREADS == ROWS * STAGED_K);
  Pack<T, VECTOR> vectors[ITEMS];

  static FK_FUNCTION int element(int item) { return (item * THREADS + thread_index()) * VECTOR; }
  static FK_FUNCTION int row(int item) {
    return ACROSS ? element(item) % ROWS : element(item) / STAGED_K;
  }
  static FK_FUNCTION int k(int item) {
    return ACROSS ? element(item) / ROWS : element(item) % STAGED_K;
  }

  FK_FUNCTION void fetch(const Remainder<T>& x) {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      GLOBAL const T* address = x.data + row(item) * x.row_stride + k(item) * x.depth_stride;
      vectors[item] =
          row(item) < x.rows && k(item) < x.depth ? load<VECTOR>(address) : Pack<T, VECTOR>{};
    }
  }

  FK_FUNCTION void put(SHARED StagedRow* tile) const {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if constexpr (ACROSS) {
        FK_UNROLL
        for (int i = 0; i < VECTOR; ++i)
          tile[row(item) + i].at[k(item)] = from_float<T>(vectors[item][i]);
      } else {
        store(tile[row(item)].at + k(item), vectors[item]);
      }
    }
  }
};

// add_products() is multiply_staged(), but may leave a lane's accumulators in another lane, from
// which settled() fetches them.
#ifdef FK_MATRIX_TILES
#include FK_MATRIX_TILES
#else
constexpr bool PRODUCTS_SETTLED = true;

FK_FUNCTION float settled(float sum) { return sum; }

template <int COLUMNS>
FK_FUNCTION void add_products(float* accumulators, SHARED const StagedRow* a,
                              SHARED const StagedRow* b, int lane) {
  const int g = lane / 4, t = lane % 4;
  if constexpr (TENSOR_CORES) {
    FK_UNROLL
    for (int k = 0; k < STAGED_K; k += 16) {
      const auto word = [&](SHARED const StagedRow& row, int i) {
        return load<2>(row.at + k + 2 * t + 8 * i).words[0];
      };
      const u32 left[4] = {word(a[g], 0), word(a[g + 8], 0), word(a[g], 1), word(a[g + 8], 1)};
      FK_UNROLL
      for (int j = 0; j < COLUMNS; j += 8)
        mma<T>(accumulators + j / 2, left, {word(b[j + g], 0), word(b[j + g], 1)});
    }
  } else {
    FK_NO_UNROLL
    for (int k = 0; k < STAGED_K; k += 4) {
      const Pack<T, 4> left[2] = {load<4>(a[g].at + k), load<4>(a[g + 8].at + k)};
      FK_UNROLL
      for (int n = 0; n < COLUMNS / 2; ++n) {
        const auto right = load<4>(b[n / 4 * 8 + 2 * t + n % 2].at + k);
        FK_UNROLL
        for (int i = 0; i < 4; ++i) accumulators[n] += left[n / 2 % 2][i] * right[i];
      }
    }
  }
}
#endif

// accumulators[16 x COLUMNS] += a b^T by a warp, with a fragment of mma() for each 8 columns. All
// warps of a block call it together, with the same b, and each with the 16 rows of a after the
// previous one's.
template <int COLUMNS>
FK_FUNCTION void multiply_staged(float* accumulators, SHARED const StagedRow* a,
                                 SHARED const StagedRow* b, int lane) {
  if constexpr (PRODUCTS_SETTLED) {
    add_products<COLUMNS>(accumulators, a, b, lane);
  } else {
    float products[COLUMNS / 2] = {};
    add_products<COLUMNS>(products, a, b, lane);
    FK_UNROLL
    for (int n = 0; n < COLUMNS / 2; ++n) accumulators[n] += settled(products[n]);
  }
}
