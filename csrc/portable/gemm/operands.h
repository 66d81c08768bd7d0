// The ways in which portable/gemm.cu brings a tile to shared memory.
// Constants: A_VECTOR, A_TRANSPOSED, B (the type that `b` is stored as), B_VECTOR, B_TRANSPOSED,
// MXFP4.
#pragma once
#include "portable/narrow.h"
#include "portable/tiles.h"

template <int ROWS, int VECTOR, bool ACROSS>
struct PlainLoader {
  static constexpr int PER_ELEMENT = 1;
  Loader<ROWS, VECTOR, ACROSS> loader;

  FK_FUNCTION void fetch(const Remainder<T>& b, const Mxfp4Scales&) { loader.fetch(b); }
  FK_FUNCTION void put(SHARED StagedRow* tile) const { loader.put(tile); }
};

// Four threads fill a row, each with eight numbers.
template <class Number>
FK_FUNCTION void put_numbers(SHARED StagedRow& row, Number number) {
  float values[8];
  FK_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = number(i);
  store(row.at + thread_index() % 4 * 8, Pack<T, 8>::of(values));
}

// A step is one block deep, and an item is one of a block's four words.
template <int ROWS>
struct Mxfp4Loader {
  static constexpr int PER_ELEMENT = 8, ITEMS = 4 * ROWS / THREADS;
  static_assert(STAGED_K == MXFP4_BLOCK && ITEMS * THREADS == 4 * ROWS);
  u32 words[ITEMS], scales[ITEMS];

  static FK_FUNCTION int row(int item) { return (item * THREADS + thread_index()) / 4; }

  // Past the edge this reads the last row again; those results are not stored.
  FK_FUNCTION void fetch(const Remainder<int>& b, const Mxfp4Scales& stored) {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      GLOBAL const int* block = b.data + smaller(row(item), b.rows - 1) * b.row_stride;
      words[item] = block[thread_index() % 4], scales[item] = *stored.of(block);
    }
  }

  FK_FUNCTION void put(SHARED StagedRow* tile) const {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      put_numbers(tile[row(item)],
                  [&](int i) { return mxfp4_value(words[item], i, scales[item]); });
    }
  }
};

// Each element is two e4m3 numbers, which T holds exactly. An item is eight of them.
template <int ROWS>
struct Fp8Loader {
  static constexpr int PER_ELEMENT = 1, ITEMS = 4 * ROWS / THREADS;
  Pack<T, 4> pairs[ITEMS];

  static FK_FUNCTION int row(int item) { return (item * THREADS + thread_index()) / 4; }

  FK_FUNCTION void fetch(const Remainder<T>& x, const Mxfp4Scales&) {
    const int k = thread_index() % 4 * 4;
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      const bool within = row(item) < x.rows && k < x.depth;
      pairs[item] = within ? load<4>(x.data + row(item) * x.row_stride + k) : Pack<T, 4>{};
    }
  }

  FK_FUNCTION void put(SHARED StagedRow* tile) const {
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item)
      put_numbers(tile[row(item)],
                  [&](int i) { return e4m3_value(pairs[item].words[i / 4], i % 4); });
  }
};

using RowLoader =
    Choose<SCALED, Fp8Loader<TILE_M>, PlainLoader<TILE_M, A_VECTOR, A_TRANSPOSED>>::Type;
using UnscaledLoader = Choose<MXFP4, Mxfp4Loader<OUTPUT_COLUMNS>,
                              PlainLoader<OUTPUT_COLUMNS, B_VECTOR, B_TRANSPOSED>>::Type;
using WeightLoader = Choose<SCALED, Fp8Loader<OUTPUT_COLUMNS>, UnscaledLoader>::Type;
