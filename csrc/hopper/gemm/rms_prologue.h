// An RMS norm that a GEMM of few rows applies on the way. `a` passes through registers, where it is
// multiplied by the norm's weight and its squares are summed. The accumulators are scaled last, so
// no block waits for a norm.
// Constants: NORM_WEIGHTED, NORM_ADDS_ONE (to its weight).
#pragma once
#include "hopper/gemm/prologue.h"

struct Prologue : IdlePrologue {
  static constexpr bool SCALES_LAST = true;
  static constexpr int STAGE_BYTES = NORM_WEIGHTED * TILE_K * sizeof(T);

  struct Shared {
    alignas(16) u32 weights[STAGES][TILE_K / 2];
  };

  // Of a warp's 16 rows. Their products with themselves have the sums on the diagonal.
  struct Squares {
    float products[2][4] = {};

    FK_FUNCTION void add(const u32 (&x)[4]) {
      mma<T>(products[0], x, {x[0], x[2]}), mma<T>(products[1], x, {x[1], x[3]});
    }

    // For the two rows that the lane has accumulators of.
    FK_FUNCTION Pair sums(int lane) const {
      const int row = lane / 4, holder = 4 * row + row / 2;
      return {shuffle(row % 2 ? products[0][1] : products[0][0], holder),
              shuffle(row % 2 ? products[1][3] : products[1][2], holder)};
    }
  };

  const T* weight;
  Real eps;

  FK_FUNCTION void load_stage(Shared& shared, int k, u32 stage, Barrier& full) const {
    if (NORM_WEIGHTED) load_bytes(shared.weights[stage], weight + k, STAGE_BYTES, full);
  }

  // On the fragment of `a` that starts at this place in a stage.
  static FK_FUNCTION void weigh(u32 (&x)[4], const Shared& shared, u32 stage, int k, int lane) {
    FK_UNROLL
    for (int i = 0; NORM_WEIGHTED && i < 4; ++i) {
      const u32 weights = shared.weights[stage][k / 2 + i / 2 * 4 + lane % 4];
      x[i] = fma_pairs<T>(x[i], weights, NORM_ADDS_ONE ? x[i] : NEGATIVE_ZEROS);
    }
  }

  FK_FUNCTION void scale(Accumulators& accumulators, const Pair& squares, int depth) const {
    const float scales[] = {inverse_root(squares.at[0] / depth + eps),
                            inverse_root(squares.at[1] / depth + eps)};
    FK_UNROLL
    for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] *= scales[n / 2 % 2];
  }
};
