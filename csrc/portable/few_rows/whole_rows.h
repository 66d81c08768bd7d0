// The input of the GEMV, where more than a plain norm gives it: each block takes its tokens through
// norm/row.h into shared memory, and the first one stores what other kernels read of that. It
// offers what prologue.h offers.
// Constants: those of portable/norm/row.h, in the namespace `before`.
#pragma once
#include "portable/expression/inputs.h"
#include "portable/team.h"

namespace before {
#include "portable/norm/row.h"

static_assert(TEAM == 32 || TEAM == THREADS);

struct Team {
  struct Shared {
    float sums[4][WARPS];  // One array for each reduction, so that one barrier each is enough.
  };

  SHARED Shared& shared;
  int sums;

  FK_FUNCTION float sum(float x) {
    x = lane_sum<32>(x);
    if constexpr (TEAM == 32) return x;
    SHARED float* of_warp = shared.sums[sums++];
    if (thread_index() % 32 == 0) of_warp[thread_index() / 32] = x;
    barrier();
    return lane_sum<32>(thread_index() % 32 < WARPS ? of_warp[thread_index() % 32] : 0.0f);
  }
};
}  // namespace before

constexpr bool SCALES_LAST = false;

struct Prologue {
  struct Params {
    before::NormRows rows;
    Index tokens;
  };

  struct Shared {
    alignas(64) T rows[HELD_TOKENS][DEPTH];
    before::Team::Shared team;
  };

  struct NormWeights {};

  const Params& p;
  SHARED Shared& shared;
  const Tokens tokens;

  FK_FUNCTION Prologue(const Params& p, SHARED Shared& shared, Tokens tokens, bool prefetches)
      : p(p), shared(shared), tokens(tokens) {
    if (prefetches) {
      p.rows.first_affine.prefetch_all(DEPTH);
      p.rows.affine.prefetch_all(DEPTH);
    }
  }

  FK_FUNCTION void measure_rows(int, int) const {
    constexpr int TEAMS = THREADS / before::TEAM;
    const bool stores = block_index() == 0;
    for (int token = thread_index() / before::TEAM; token < tokens.count; token += TEAMS) {
      before::Team team = {shared.team, 0};
      const before::RowAt at = {p.rows.shape.locate(tokens.input_row(token))};
      before::norm_row(p.rows, at, stores, team, [&](int item, const Pack<T, before::VECTOR>& y) {
        store(&shared.rows[token][before::channel(item)], y);
        if (stores && p.rows.y.data) p.rows.y.at(at.place).store(before::channel(item), y);
      });
    }
    barrier();
  }

  FK_FUNCTION Vector load_raw(int token, int k) const {
    const int row = smaller(token, tokens.count - 1);
    return within_depth(k) ? load<VECTOR>(&shared.rows[row][k]) : Vector{};
  }

  FK_FUNCTION NormWeights load_weights(int) const { return {}; }

  FK_FUNCTION void normalise(float (&values)[VECTOR], const Vector& x, NormWeights, int, int,
                             float&) const {
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) values[i] = x[i];
  }

  FK_FUNCTION float final_scale(float) const { return 1.0f; }
};
