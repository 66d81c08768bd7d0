// Matrices as blocks of 16 x 16, of which a warp holds eight numbers in each lane. Constants: T.
#pragma once
#include "ampere/fragments.h"
#include "ampere/swizzle.h"

using Block = float[8];
using Fragment = Pack<T, 8>;  // A block that is rounded, and can be multiplied.

FK_FUNCTION int lane_index() { return u32(thread_index()) % 32; }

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

// Each lane gives the address of half `lane / 16` of row `lane % 16`.
template <bool TRANSPOSED>
FK_FUNCTION Fragment load_block(const Pack<T, 8>* half_row) {
  u32 words[4];
  load_fragments<TRANSPOSED>(words, half_row);
  return {{words[0], words[TRANSPOSED ? 2 : 1], words[TRANSPOSED ? 1 : 2], words[3]}};
}

// A block in memory.
struct StoredBlock {
  Pack<T, 8> halves[2][16];

  FK_FUNCTION Fragment get() const { return load_block<false>(of_lane()); }
  FK_FUNCTION Fragment transposed() const { return load_block<true>(of_lane()); }

  FK_FUNCTION void put(const Fragment& x) {
    FK_UNROLL
    for (int i = 0; i < 4; ++i) halves[i / 2][row_of(2 * i)].words[lane_index() % 4] = x.words[i];
  }

 private:
  FK_FUNCTION const Pack<T, 8>* of_lane() const {
    return &halves[lane_index() / 16][lane_index() % 16];
  }
};

// A matrix in shared memory. Its blocks are named by row and column.
//
// Rows are whole, since cp.async fetches a sector twice if its halves go to different lines.
template <int ROWS, int COLUMNS>
struct Tile {
  static constexpr int VECTORS = COLUMNS / 8, SWIZZLE = smaller(VECTORS & -VECTORS, 8);
  Pack<T, 8> rows[ROWS][VECTORS];

  FK_FUNCTION Fragment get(int r, int c) const { return load_block<false>(of_lane(r, c)); }
  FK_FUNCTION Fragment transposed(int r, int c) const { return load_block<true>(of_lane(r, c)); }

  FK_FUNCTION void put(int r, int c, const Fragment& x) {
    FK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * r + row_of(2 * i);
      rows[row][place(row, 2 * c + i / 2)].words[lane_index() % 4] = x.words[i];
    }
  }

  // So many threads start the copy. What lies past the last row or column becomes zero.
  template <int COPIERS>
  FK_FUNCTION void fetch(const T* first, Index stride, int row_count, int columns) {
    const u32 thread = u32(thread_index()) % COPIERS;
    FK_UNROLL
    for (u32 start = 0; start < ROWS * VECTORS; start += COPIERS) {
      const int row = (start + thread) / VECTORS, vector = (start + thread) % VECTORS;
      const bool present = row < row_count && 8 * vector < columns;
      if (ROWS * VECTORS % COPIERS == 0 || row < ROWS)
        copy_vector(&rows[row][place(row, vector)],
                    present ? first + row * stride + 8 * vector : first, present);
    }
  }

 private:
  static FK_FUNCTION u32 place(u32 row, u32 vector) { return swizzled_place<VECTORS>(row, vector); }

  FK_FUNCTION const Pack<T, 8>* of_lane(int r, int c) const {
    const u32 lane = lane_index();
    return &rows[16 * r + lane % 16][2 * c / SWIZZLE * SWIZZLE +
                                     place(lane, 2 * c % SWIZZLE + lane / 16 % 2) % SWIZZLE];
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
