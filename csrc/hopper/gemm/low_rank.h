// Starts a warp's accumulators with the adapters' terms, by mma.sync, straight from global memory.
// A number that is no bfloat16 is split into two, which keeps 16 of its bits.
#pragma once
#include "portable/adapters.h"

// Four numbers of a row, as a lane's part of an operand. The order within a sum is free.
struct SplitQuad {
  u32 high[2], low[2];

  template <class Quad>
  FK_FUNCTION SplitQuad(const Quad& quad, float scale = 1.0f) {
    FK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float a = quad[2 * i] * scale, b = quad[2 * i + 1] * scale;
      const Pack<bf16, 2> rounded = {{high[i] = round_pair<bf16>(a, b)}};
      low[i] = round_pair<bf16>(a - rounded[0], b - rounded[1]);
    }
  }
};

// To the OUTPUT_COLUMNS accumulators that start at column FIRST.
template <int FIRST>
FK_FUNCTION void add_adapter(Accumulators& accumulators, const Adapter& adapter, const Problem& p,
                             const Tile& tile, int row, int lane) {
  using UpQuad = Adapter::Quad<UP_VECTOR>;
  constexpr int FRAGMENTS = OUTPUT_COLUMNS / 8, REGISTERS = UP_VECTOR == 1 ? 4 : sizeof(Low);
  constexpr int FITTING = (GROUP_ROWS * TILE_N > 128 * 128 ? 16 : 64) / REGISTERS;
  constexpr int AT_ONCE = smaller(FRAGMENTS & -FRAGMENTS, FITTING);
  const int rank = adapter.rank, last_output = tile.weight_rows(p) - 1;
  FK_UNROLL
  for (int first = 0; first < FRAGMENTS; first += AT_ONCE) {
    FK_NO_UNROLL
    for (int step = 0; step < MOST_RANK; step += 16) {
      const int k = step + lane % 4 * 4;
      Adapter::Quad<RANK_VECTOR> rows[2];
      FK_UNROLL
      for (int i = 0; i < 2; ++i)
        rows[i].load(adapter.low_row(smaller(row + lane / 4 + 8 * i, tile.end_row - 1)), k, rank);
      UpQuad columns[AT_ONCE];
      // Were this known before the loops, all the addresses would be kept in registers.
      u32 own[] = {u32(lane / 4)};
      pin(own);
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const int output = tile.weight_row(8 * (first + i) + own[0]);
        columns[i].load(adapter.up_row(smaller(output, last_output)), k, rank);
      }
      warp_barrier();  // Or the assembler spreads those loads out, and each is waited for.
      const SplitQuad top(rows[0], adapter.scale), bottom(rows[1], adapter.scale);
      const u32 high[4] = {top.high[0], bottom.high[0], top.high[1], bottom.high[1]};
      const u32 low[4] = {top.low[0], bottom.low[0], top.low[1], bottom.low[1]};
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const SplitQuad up(columns[i]);
        float* sums = accumulators + FIRST / 2 + 4 * (first + i);
        mma<bf16>(sums, high, up.high), mma<bf16>(sums, low, up.high);
        if (!is_same<Low, bf16>) mma<bf16>(sums, high, up.low);
      }
    }
  }
}

FK_FUNCTION void start_with_adapters(Accumulators& accumulators,
                                     const Adapters (&of_weights)[WEIGHTS], const Problem& p,
                                     const Tile& tile, int row, int lane) {
  FK_UNROLL
  for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] = 0.0f;
  FK_NO_UNROLL
  for (int n = 0; n < ADAPTERS && tile.split == 0; ++n) {
    add_adapter<0>(accumulators, of_weights[tile.weight(0)].each[n], p, tile, row, lane);
    if constexpr (GATED)
      add_adapter<TILE_N - OUTPUT_COLUMNS>(accumulators, of_weights[WEIGHTS - 1].each[n], p, tile,
                                           row, lane);
  }
  pin(accumulators);
}
