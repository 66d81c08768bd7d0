// One step of an operand in shared memory, and how it gets there.
#pragma once
#include "ampere/fragments.h"
#include "ampere/swizzle.h"

// ROWS of an operand. A line is what is contiguous in memory: a row, or if TRANSPOSED one k.
template <int ROWS, bool TRANSPOSED>
struct Panel {
  static constexpr int LINES = TRANSPOSED ? TILE_K : ROWS,
                       VECTORS = (TRANSPOSED ? ROWS : TILE_K) / 8;
  Pack<T, 8> vectors[LINES][VECTORS];

  FK_FUNCTION Pack<T, 8>& at(u32 line, u32 vector) {
    return vectors[line][swizzled_place<VECTORS>(line, vector)];
  }

  // 16 x 16 elements, as the `a` of one mma() or the `b` of two.
  template <bool IS_A>
  FK_FUNCTION void get(u32 (&words)[4], u32 row, u32 k, u32 lane) const {
    row += 8 * (IS_A ? lane / 8 % 2 : lane / 16), k += 8 * (IS_A ? lane / 16 : lane / 8 % 2);
    const u32 vector = swizzled_place<VECTORS>(lane, (TRANSPOSED ? row : k) / 8);
    load_fragments<TRANSPOSED>(words, &vectors[(TRANSPOSED ? k : row) + lane % 8][vector]);
  }
};

// A thread's share of the copies into a panel. What lies past the last row or k becomes zero.
template <int ROWS, bool TRANSPOSED>
struct Copier {
  using To = Panel<ROWS, TRANSPOSED>;
  static constexpr int TEAM = To::VECTORS == 6 ? 8 : To::VECTORS;  // The threads of a line.
  static constexpr int TEAMS = THREADS / TEAM;

  const T* first;
  Index line_stride, fold_stride;
  int rows;

  FK_FUNCTION void aim(const Matrices<const T>& x, const Tile& tile, int row, int end_row) {
    line_stride = TRANSPOSED ? x.step : x.row_stride, fold_stride = x.fold_stride;
    first = x.at(tile, 0, row).data + own_line() * line_stride + 8 * own_vector();
    rows = end_row - row;
  }

  // Starts one of so many `shares` of the copies. `depth` is what is left of K.
  FK_FUNCTION void start(To& to, Depth at, int depth, int share, int shares) const {
    const T* from = first + at.fold * fold_stride + at.k * (TRANSPOSED ? line_stride : 1);
    const bool is_within = 8 * own_vector() < (TRANSPOSED ? rows : depth);
    const int lines = is_within ? (TRANSPOSED ? depth : rows) - own_line() : 0;
    FK_UNROLL
    for (int line = share * TEAMS; line < To::LINES; line += shares * TEAMS) {
      const bool has_line = To::LINES % TEAMS == 0 || line + own_line() < To::LINES;
      if (has_line && (TEAM == To::VECTORS || own_vector() < To::VECTORS))
        copy_vector(&to.at(line + own_line(), own_vector()), from + line * line_stride,
                    line < lines);
    }
  }

 private:
  static FK_FUNCTION int own_line() { return u32(thread_index()) / TEAM; }
  static FK_FUNCTION int own_vector() { return u32(thread_index()) % TEAM; }
};
