// The items of an axis that one thread visits. Its group has one run of them, so that what the
// group reads at once lies together. Of those the thread has a run, or one in every THREADS.
// Constants: CONTIGUOUS.
#pragma once

// How an axis is shared out.
struct Shares {
  Index groups;
  Index longest;  // The most items that any thread has.
};

template <u32 THREADS>
struct ThreadMapping {
  static constexpr u32 STEP = CONTIGUOUS ? 1 : THREADS;
  u32 first, end;

  FK_FUNCTION ThreadMapping(u32 items, u32 longest, u32 group, u32 own) {
    const u32 start = group * THREADS * longest;
    first = start + (CONTIGUOUS ? own * longest : own);
    end = smaller(CONTIGUOUS ? first + longest : start + THREADS * longest, items);
  }

  FK_FUNCTION bool has(u32 item, u32 ahead) const { return item + ahead * STEP < end; }

  // Past the end, the last item is read again: behind a branch, each load would be waited for.
  FK_FUNCTION u32 at(u32 item, u32 ahead) const { return smaller(item + ahead * STEP, end - 1); }
};
