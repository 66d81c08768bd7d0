// The sum of each row of a transposed `a`, which is a bias's gradient where the GEMM gives the
// weight's. Spare warps read the stages, each a box of 64 rows. That takes them longer than the
// tensor cores take, so the first few columns of tiles, its `sharers`, take the steps in turn. Of
// those and of their splits, the last to finish adds up the parts in order.
// Constants: RowSum.
#pragma once

struct RowSums {
  RowSum* sums;
  float* partials;  // [box, part, row]
  u32* counters;    // [box]
  Index sharers;

  template <class Shared>
  FK_FUNCTION void add_up(const Problem& p, Shared& shared, u32 clusters, int box) const {
    const int lane = thread_index() % 32;
    Cursor<STAGES> cursor;
    for (u32 work = block_index() / CLUSTER; work < p.works; work += clusters) {
      const Tile tile(p, work, block_index() % CLUSTER);
      const int first_row = tile.row + 64 * box;
      const int sharer = tile.column / OUTPUT_COLUMNS;
      const bool is_own = sharer < sharers && 64 * box < TILE_M && first_row < p.rows;
      float totals[8] = {};  // Of the rows from lane % 8 * 8 on, over a quarter of K.
      FK_NO_UNROLL
      for (int left = tile.steps, turn = sharer; left > 0; --left, cursor.advance()) {
        shared.ring.await_full(cursor);
        if (is_own && turn-- == 0) {
          add_box(totals, shared.stages[cursor.stage].a + box * 64 * TILE_K, lane);
          turn = int(sharers) - 1;
        }
        warp_barrier();
        shared.ring.template release<CLUSTER>(cursor, lane);
      }
      if (is_own) finish(p, totals, first_row, tile.split * int(sharers) + sharer, lane);
    }
  }

 private:
  static FK_FUNCTION void add_box(float (&totals)[8], const T* box, int lane) {
    FK_NO_UNROLL
    for (int first = 0; first < TILE_K; first += 16) {
      Pack<T, 8> vectors[4];
      FK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int k = 4 * i + lane / 8;
        vectors[i] = load<8>(box + 64 * (first + k) + 8 * (lane % 8 ^ k % 8));
      }
      FK_UNROLL
      for (int n = 0; n < 32; ++n) totals[n % 8] += vectors[n / 8][n % 8];
    }
  }

  FK_FUNCTION void finish(const Problem& p, const float (&totals)[8], int first_row, int part,
                          int lane) const {
    const int row = lane % 8 * 8 + lane / 8 * 2;
    float pair[2] = {};
    FK_UNROLL
    for (int i = 0; i < 8; ++i) {
      float total = totals[i] + shuffle_xor(totals[i], 8);
      total += shuffle_xor(total, 16);
      if (i / 2 == lane / 8) pair[i % 2] = total;
    }
    if (const int parts = p.splits * sharers; parts > 1) {
      float* of_parts = partials + Index(first_row) * parts + row;
      store(of_parts + 64 * part, Pack<float, 2>::of(pair));
      if (!is_last_warp(counters + first_row / 64, parts)) return;
      pair[0] = pair[1] = 0.0f;
      FK_NO_UNROLL
      for (int first = 0; first < parts; first += 8) {
        Pack<float, 2> loaded[8] = {};
        FK_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (first + i < parts) loaded[i] = load<2>(of_parts + 64 * (first + i));
        }
        FK_UNROLL
        for (int n = 0; n < 16; ++n) pair[n % 2] += loaded[n / 2][n % 2];
      }
    }
    FK_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (first_row + row + i < p.rows) sums[first_row + row + i] = from_float<RowSum>(pair[i]);
    }
  }
};
