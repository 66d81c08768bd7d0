// The scales of a GEMM on e4m3 numbers, which stand two in each element of its operands.
//
// A step is cut into runs within which no scale changes. Each run's products are added, scaled, to
// float32 accumulators. An operand with one scale for all of K is scaled once, after the LAST step.
// Constants: A_SCALE_ROWS, A_SCALE_K, B_SCALE_ROWS, B_SCALE_K, and those of the header.
#pragma once
#include "portable/gemm/epilogue.h"

constexpr int STEP_NUMBERS = 2 * TILE_K;
constexpr int RUN_NUMBERS = smaller(smaller(A_SCALE_K, B_SCALE_K), STEP_NUMBERS);
constexpr int RUNS = STEP_NUMBERS / RUN_NUMBERS;
// How many of a tile's columns are sure to share a scale.
constexpr int ALIGNED_COLUMNS = INTERLEAVED ? TILE_N : OUTPUT_COLUMNS;
constexpr int SCALE_SPAN =
    B_SCALE_ROWS < 8 ? 1 : smaller(B_SCALE_ROWS, ALIGNED_COLUMNS & -ALIGNED_COLUMNS);

struct alignas(8) RunScales {
  float rows[SCALED ? TILE_M : 1], columns[SCALED ? TILE_N / SCALE_SPAN : 1];
};

// One of so many THREADS that fill the scales of a tile's steps.
template <int THREADS>
struct ScaleFetcher {
  static constexpr int SPANS = TILE_N / SCALE_SPAN;
  const int thread;
  // Found once for each tile: a step has no time to work out addresses.
  Row<const float> rows[ceil_div(TILE_M, THREADS)], columns[ceil_div(SPANS, THREADS)];

  FK_FUNCTION ScaleFetcher(const Problem& p, const Tile& tile, int thread) : thread(thread) {
    FK_UNROLL
    for (int i = 0; i < TILE_M; i += THREADS) {
      const u32 row = smaller<int>(tile.row + i + thread, p.rows - 1);
      rows[i / THREADS] = {p.a_scales.at(tile.outer, row / A_SCALE_ROWS, 0),
                           p.a_scales.depth_stride};
    }
    FK_UNROLL
    for (int i = 0; i < SPANS; i += THREADS) {
      const int column = smaller(i + thread, SPANS - 1) * SCALE_SPAN;
      const u32 row = smaller(tile.weight_row(column), tile.weight_rows(p) - 1);
      const BlockScales<const float>& from = p.b_scales[tile.weight(column)];
      columns[i / THREADS] = {from.at(tile.outer, row / B_SCALE_ROWS, 0), from.depth_stride};
    }
  }

  // Each scale goes by `copy(to, from)`. Past the end of the sum they are zeros.
  template <class Copy>
  FK_FUNCTION void fetch(SHARED RunScales* runs, const Problem& p, const Tile& tile, int step,
                         Copy copy) const {
    FK_NO_UNROLL
    for (int run = 0; run < RUNS; ++run) {
      const u32 k = (tile.first_step + step) * STEP_NUMBERS + run * RUN_NUMBERS;
      const bool last = step + 1 == tile.steps && run == 0;
      const auto fill = [&](SHARED float* to, const Row<const float>* from, int count, u32 depth) {
        FK_UNROLL
        for (int i = 0; i < count; i += THREADS) {
          if ((depth == WHOLE && !last) || (i + THREADS > count && i + thread >= count)) continue;
          if (k < 2 * u32(p.depth)) {
            copy(to + i + thread, from[i / THREADS].data + k / depth * from[i / THREADS].step);
          } else {
            to[i + thread] = 0.0f;
          }
        }
      };
      fill(runs[run].rows, rows, TILE_M, A_SCALE_K);
      fill(runs[run].columns, columns, SPANS, B_SCALE_K);
    }
  }
};

// A warp's scales for 16 rows and N columns, from a `row` and a `column` of the tile on: those of
// one run, or if LAST those for all of K. They are read early, while the products are made.
template <bool LAST, int N>
struct Factors {
  static constexpr bool OF_A = (A_SCALE_K == WHOLE) == LAST;
  static constexpr bool OF_B = (B_SCALE_K == WHOLE) == LAST;
  static constexpr bool HELD = SCALE_SPAN > 1;  // One for each column would not fit.
  SHARED const RunScales& scales;
  const int column, lane;
  float a[2], b[HELD ? ceil_div(N, SCALE_SPAN) : 1];

  FK_FUNCTION Factors(SHARED const RunScales& scales, int row, int column, int lane)
      : scales(scales), column(column), lane(lane) {
    FK_UNROLL
    for (int half = 0; half < 2; ++half)
      a[half] = OF_A ? scales.rows[row + 8 * half + lane / 4] : 1.0f;
    FK_UNROLL
    for (int i = 0; HELD && i < N; i += SCALE_SPAN) b[i / SCALE_SPAN] = of_column(i);
  }

  // Adds the `products`, scaled, to the accumulators. If LAST, they replace the accumulators.
  FK_FUNCTION void apply(Accumulators& accumulators, const float (&products)[N / 2]) const {
    FK_UNROLL
    for (int n = 0; n < N / 2; ++n) {
      const int own = n / 4 * 8;
      const float factor =
          a[n / 2 % 2] * (HELD ? b[own / SCALE_SPAN] : of_column(own + lane % 4 * 2 + n % 2));
      accumulators[column / 2 + n] =
          LAST ? factor * products[n] : accumulators[column / 2 + n] + factor * products[n];
    }
  }

 private:
  FK_FUNCTION float of_column(int own) const {
    return OF_B ? scales.columns[(column + own) / SCALE_SPAN] : 1.0f;
  }
};
