// Matrices as blocks of 16 x 16, of which a warp holds eight numbers in each lane. Constants: T.
#pragma once
#include "ampere/fragments.h"

using Block = float[8];
using Fragment = Pack<T, 8>;  // A block that is rounded, and can be multiplied.

FK_FUNCTION int lane_index() { return thread_index() % 32; }

// Where a lane's number `n` lies in its block.
FK_FUNCTION int row_of(int n) { return lane_index() / 4 + n / 2 % 2 * 8; }
FK_FUNCTION int column_of(int n) { return lane_index() % 4 * 2 + n % 2 + n / 4 * 8; }

// sum += a b^T
FK_FUNCTION void multiply(Block& sum, const Fragment& a, const Fragment& b) {
  mma<T>(sum, a.words, {b.words[0], b.words[2]});
  mma<T>(sum + 4, a.words, {b.words[1], b.words[3]});
}

// Rounds `number(n)` for each n.
template <class Numbers>
FK_FUNCTION Fragment fragment_of(const Numbers& number) {
  Block block;
  FK_UNROLL
  for (int n = 0; n < 8; ++n) block[n] = number(n);
  return Fragment::of(block);
}

// A block in memory, as its four quarters. The `twist` shuffles their rows, so that a long row of a
// tile is spread over the banks.
struct StoredBlock {
  Pack<T, 8> vectors[32];

  static FK_FUNCTION int place(int row, int half, int twist = 0) {
    return 16 * half + (row ^ (2 * twist + half) % 8);
  }

  template <bool TRANSPOSED = false>
  FK_FUNCTION Fragment get(int twist = 0) const {
    u32 words[4];
    load_fragments<TRANSPOSED>(words, vectors + place(lane_index() % 16, lane_index() / 16, twist));
    return {{words[0], words[TRANSPOSED ? 2 : 1], words[TRANSPOSED ? 1 : 2], words[3]}};
  }

  FK_FUNCTION Fragment transposed() const { return get<true>(); }

  FK_FUNCTION void put(const Fragment& x, int twist = 0) {
    FK_UNROLL
    for (int i = 0; i < 4; ++i)
      vectors[place(row_of(2 * i), i / 2, twist)].words[lane_index() % 4] = x.words[i];
  }
};

// A matrix in shared memory. Its blocks are named by row and column.
template <int ROWS, int COLUMNS>
struct Tile {
  static constexpr int VECTORS = COLUMNS / 8;
  StoredBlock blocks[ROWS / 16][COLUMNS / 16];

  FK_FUNCTION Fragment get(int r, int c) const { return blocks[r][c].get(c); }
  FK_FUNCTION Fragment transposed(int r, int c) const { return blocks[r][c].template get<true>(c); }

  FK_FUNCTION void put(int r, int c, const Fragment& x) { blocks[r][c].put(x, c); }

  // So many threads start the copy. What lies past the last row or column becomes zero.
  template <int COPIERS>
  FK_FUNCTION void fetch(const T* first, Index stride, int rows, int columns) {
    const u32 thread = u32(thread_index()) % COPIERS;
    FK_UNROLL
    for (u32 start = 0; start < ROWS * VECTORS; start += COPIERS) {
      const int row = (start + thread) / VECTORS, vector = (start + thread) % VECTORS;
      const bool present = row < rows && 8 * vector < columns;
      if (ROWS * VECTORS % COPIERS == 0 || row < ROWS)
        copy_vector(blocks[row / 16][vector / 2].vectors +
                        StoredBlock::place(row % 16, vector % 2, vector / 2),
                    present ? first + row * stride + 8 * vector : first, present);
    }
  }
};

// The same for a record, which is copied as it is.
template <int COPIERS, class Record>
FK_FUNCTION void fetch(Record& to, const Record& from) {
  FK_UNROLL
  for (u32 start = 0; start < sizeof(Record); start += 16 * COPIERS) {
    const u32 at = start + u32(thread_index()) % COPIERS * 16;
    if (at < sizeof(Record))
      copy_vector(reinterpret_cast<u8*>(&to) + at, reinterpret_cast<const u8*>(&from) + at, true);
  }
}
