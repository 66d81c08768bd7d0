// Weights of 8 or 4 bits. The producers' warpgroup writes them to the ring as numbers of T,
// swizzled as TMA would have.
//
// Each of its warps has a quarter of the tile's weight rows, and a ring of its own that TMA keeps
// filling with "runs": 128 bytes of each row, as they are stored. A lane expands whole vectors.
// Constants: FK_WEIGHTS (the header for their format) and its own in the namespace `narrow`, and
// HELD_RUNS.
#pragma once
#include "ampere/gemm/narrow_format.h"

struct NarrowWeights {
  static constexpr bool ARE_USED = true;
  static constexpr int WARP_ROWS = TILE_N / 4, RUN_VECTORS = 8;
  static constexpr int STEP_VECTORS = TILE_K / narrow::VECTOR,
                       RUN_STEPS = RUN_VECTORS / STEP_VECTORS;
  // A lane has several rows, or shares one.
  static constexpr int ROWS = ceil_div(WARP_ROWS, 32), SHARERS = ceil_div(32, WARP_ROWS);
  static constexpr int OWN_VECTORS = STEP_VECTORS / SHARERS;

  struct Shared {
    Pack<u32, 4> runs[4][HELD_RUNS][WARP_ROWS][RUN_VECTORS];
  };
  struct Barriers {
    Barrier full[4][HELD_RUNS];

    FK_FUNCTION void initialise() {
      FK_UNROLL
      for (int i = 0; i < 4 * HELD_RUNS; ++i) full[i % 4][i / 4].initialise(1);
    }
  };

  narrow::Layer layers[WEIGHTS];
  Index group_strides[WEIGHTS];  // Of the scales and the zeros.

  // Expands all of a block's tiles. For each step, `begin(tile, step)` gives the stage's `b` once
  // it is free, and `end(work, tile, step)` follows.
  template <class Params, class Begin, class End>
  FK_FUNCTION void expand(const Params& p, Shared& shared, Barriers& barriers, Begin begin,
                          End end) const {
    const int warp = uniform_warp() % 4, lane = thread_index() % 32;
    Requests<Params> requests(p, shared, barriers, warp);
    for (int i = 0; i < HELD_RUNS; ++i) requests.refill(i);

    Cursor<HELD_RUNS> run;
    const int own_vector = lane / WARP_ROWS * OWN_VECTORS, first_row = lane % WARP_ROWS;
    for (u32 work = p.first_work(); work < requests.works; work += p.clusters) {
      const Tile tile(p.problem, work);
      narrow::Weights::Source sources[ROWS];
      narrow::Weights next[ROWS][OWN_VECTORS];
      // Past K the rows of `a` are zeros, and any scale serves.
      const auto load_scales = [&](u32 step) {
        FK_UNROLL
        for (int n = 0; n < ROWS * OWN_VECTORS; ++n) {
          const u32 k = step * TILE_K + (own_vector + n % OWN_VECTORS) * narrow::VECTOR;
          next[n / OWN_VECTORS][n % OWN_VECTORS].load_scales(
              sources[n / OWN_VECTORS], smaller<u32>(k, p.problem.depth - narrow::VECTOR));
        }
      };
      FK_UNROLL
      for (int i = 0; i < ROWS; ++i)
        sources[i] = source_of(p.problem, tile, warp * WARP_ROWS + first_row + 32 * i);
      load_scales(tile.first_step);

      FK_NO_UNROLL
      for (int step = 0; step < tile.steps; ++step) {
        const int first_vector = u32(step) % RUN_STEPS * STEP_VECTORS + own_vector;
        if (u32(step) % RUN_STEPS == 0) barriers.full[warp][run.stage].wait(run.lap);
        narrow::Weights held[ROWS][OWN_VECTORS];
        FK_UNROLL
        for (int n = 0; n < ROWS * OWN_VECTORS; ++n) {
          const int i = n / OWN_VECTORS, j = n % OWN_VECTORS, row = first_row + 32 * i;
          held[i][j] = next[i][j];
          read(held[i][j].words, shared.runs[warp][run.stage], row, first_vector + j);
        }
        load_scales(tile.first_step + step + 1);
        T* b = begin(tile, step) + (warp * WARP_ROWS + first_row) * TILE_K;
        FK_UNROLL
        for (int n = 0; n < ROWS * OWN_VECTORS; ++n) {
          const int i = n / OWN_VECTORS, j = n % OWN_VECTORS;
          write(b + 32 * i * TILE_K, lane % 8, (own_vector + j) * narrow::VECTOR, held[i][j]);
        }
        warp_barrier();
        end(work, tile, step);
        if (u32(step + 1) % RUN_STEPS == 0 || step + 1 == tile.steps)
          requests.refill(run.stage), run.advance();
      }
    }
  }

 private:
  // A warp's place among the runs that it has yet to ask for.
  template <class Params>
  struct Requests {
    const Params& p;
    Shared& shared;
    Barriers& barriers;
    const int warp;
    const u32 works;
    u32 work;
    int step = 0, end = 0, weight, row, group;

    FK_FUNCTION Requests(const Params& p, Shared& shared, Barriers& barriers, int warp)
        : p(p),
          shared(shared),
          barriers(barriers),
          warp(warp),
          works(p.problem.work_count()),
          work(p.first_work()) {}

    FK_FUNCTION void refill(int stage) {
      if (step >= end) {
        if (work >= works) return;
        const Tile tile(p.problem, work);
        step = tile.first_step, end = step + tile.steps, work += p.clusters, group = tile.outer;
        weight = tile.weight(warp * WARP_ROWS), row = tile.weight_row(warp * WARP_ROWS);
      }
      if (is_leader()) {
        Barrier& full = barriers.full[warp][stage];
        full.arrive_expecting(sizeof(shared.runs[0][0]));
        if constexpr (narrow::TILE_ROWS > 1) {
          for (int i = 0; i < WARP_ROWS; i += 8)
            load_box(shared.runs[warp][stage][i], p.b[weight], {0, 2 * step, (row + i) / 8, 0, 0},
                     full);
        } else {
          load_box(shared.runs[warp][stage], p.b[weight],
                   {step * STEP_VECTORS * 8, row, group, 0, 0}, full);
        }
      }
      step += RUN_STEPS;
    }
  };

  // Past the edge it is the last row again; those results are not stored.
  FK_FUNCTION narrow::Weights::Source source_of(const Problem& p, const Tile& tile,
                                                int column) const {
    const int weight = tile.weight(column);
    auto row = layers[weight].row(smaller(tile.weight_row(column), tile.weight_rows(p) - 1));
    row.scales += tile.outer * group_strides[weight],
        row.zeros += tile.outer * group_strides[weight];
    return narrow::Weights::source(row, 0);
  }

  // The eight lines of a run of tiled weights have two tiles, and each line two of their rows.
  static FK_FUNCTION void read(u32 (&words)[4], const Pack<u32, 4> (&lines)[WARP_ROWS][RUN_VECTORS],
                               u32 row, u32 vector) {
    if constexpr (narrow::TILE_ROWS > 1) {
      const u32 line = vector / 4 * 4 + row % 8 / 2;
      FK_UNROLL
      for (int i = 0; i < 4; ++i)
        words[i] = lines[row / 8 * 8 + line][(row % 2 * 4 + i) ^ line].words[vector % 4];
    } else {
      const Pack<u32, 4> stored = lines[row][vector ^ row % 8];
      FK_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = stored.words[i];
    }
  }

  static FK_FUNCTION void write(T* row, int swizzle, int k, const narrow::Weights& weights) {
    FK_UNROLL
    for (int first = 0; first < narrow::VECTOR; first += 8)
      store(row + ((k + first) ^ swizzle * 8), eight_numbers(weights, first));
  }
};
