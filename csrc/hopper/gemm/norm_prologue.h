// The norm that gives a GEMM its few rows, done by the GEMM's warpgroups while its first weights
// arrive. They store the normalised rows, and TMA loads those once all are counted as done. So the
// values are those of a pass of its own.
//
// Warpgroups claim rows from a counter, so no block ever waits for one that has not started.
// Constants: those of portable/norm/row.h, in the namespace `before`.
#pragma once
#include "hopper/gemm/prologue.h"
#include "portable/expression/inputs.h"

namespace before {
#include "portable/norm/row.h"

constexpr u32 ROWS_AT_ONCE = 128 / TEAM;
static_assert(TEAM <= 32 || TEAM == 128);

struct Warpgroup {
  // Each use takes the other of two copies, so that one barrier is enough.
  struct Shared {
    float of_warp[2][4];
  };

  Shared& shared;
  int copy = 0;

  FK_FUNCTION float sum(float x) {
    x = lane_sum<smaller(TEAM, 32)>(x);
    if constexpr (TEAM <= 32) return x;
    const float* of_warp = from_each_warp(x);
    return (of_warp[0] + of_warp[1]) + (of_warp[2] + of_warp[3]);
  }

  // The warpgroup meets, and gets the number that its first thread has.
  FK_FUNCTION u32 from_first(u32 x) { return float_as_bits(*from_each_warp(bits_as_float(x))); }

 private:
  FK_FUNCTION const float* from_each_warp(float x) {
    float* of_warp = shared.of_warp[copy ^= 1];
    if (thread_index() % 32 == 0) of_warp[thread_index() / 32 % 4] = x;
    meet(thread_index() / 128, 128);
    return of_warp;
  }
};
}  // namespace before

struct Prologue : IdlePrologue {
  struct Shared {
    before::Warpgroup::Shared of_group[2];
  };

  before::NormRows rows;
  u32* counters;  // Of the rows that are claimed, and a line further on of those that are done.

  // The consumers call this before they wait for earlier kernels, none of which has the counters.
  FK_FUNCTION u32 claim_first() const {
    const u32 first = claim_next();
    if (first < u32(rows.shape.rows)) rows.affine.prefetch_all(rows.width);
    return first;
  }

  // And then this, with what that gave.
  FK_FUNCTION void normalise(Shared& shared, u32 claimed) const {
    before::Warpgroup group{shared.of_group[thread_index() / 128]};
    const u32 count = rows.shape.rows;
    for (u32 first = group.from_first(claimed); first < count;) {
      const u32 row = first + thread_index() % 128 / before::TEAM;
      const before::RowAt at = {rows.shape.locate(smaller(row, count - 1))};
      claimed = claim_next();
      before::norm_row(rows, at, row < count, group, [&](int item, const auto& vector) {
        if (row < count) rows.y.at(at.place).store(before::channel(item), vector);
      });
      const u32 done = smaller(before::ROWS_AT_ONCE, count - first);
      first = group.from_first(claimed);
      if (thread_index() % 128 == 0) announce(counters + 32, done);
    }
  }

  FK_FUNCTION void await_rows() const { await_count(counters + 32, rows.shape.rows); }

 private:
  FK_FUNCTION u32 claim_next() const {
    return thread_index() % 128 == 0 ? claim(counters, before::ROWS_AT_ONCE) : ~0u;
  }
};
