// Turns the sizes of groups, in whichever form they are given, into gemm/schedule.h's list.
//
// One block does it all. A thread takes a "run": a group, or with ids the rows from one aligned
// row on that have one id. A size out of range stops the program, and has no tiles until it stops.
// Constants: FORM, ALIGNMENT, TILE_M, THREADS.
#pragma once
#include "portable/gemm/schedule.h"

constexpr int WARPS = THREADS / 32;

struct Scheduling {
  GLOBAL const int* sizes;
  Index step, runs, groups, rows, band, most_tiles;
  GLOBAL Scheduled* schedule;

  FK_FUNCTION int at(Index i) const { return sizes[i * step]; }
};

struct Sums {
  Index of_thread[THREADS], of_warp[WARPS];
};

struct Run {
  int group;
  Index start, end;
  bool valid;
};

FK_FUNCTION Run run_of(const Scheduling& p, int index) {
  if constexpr (FORM == Groups::ids) {
    const Index start = Index(index) * ALIGNMENT;
    const int group = p.at(start);
    const bool continues = group == -1 || (index > 0 && p.at(start - ALIGNMENT) == group);
    Index end = continues ? start : start + ALIGNMENT;
    while (!continues && end < p.rows && p.at(end) == group) end += ALIGNMENT;
    return {group, start, smaller(end, p.rows), group >= -1 && group < p.groups};
  } else if constexpr (FORM == Groups::offsets) {
    return {index, p.at(index), p.at(index + 1), p.at(index) <= p.at(index + 1)};
  } else if constexpr (FORM == Groups::ends) {
    const Index before = index > 0 ? p.at(index - 1) : 0, end = p.at(index);
    return {index, smaller(ceil_div<Index>(before, ALIGNMENT) * ALIGNMENT, end), end,
            before <= end};
  } else {
    const int size = p.at(index);
    return {index, 0, size, size >= 0 && (FORM == Groups::counts || size % ALIGNMENT == 0)};
  }
}

// The sum of `x` over the earlier threads. That over all is added to `total`.
FK_FUNCTION Index sum_before(Index x, Index& total, SHARED Sums& shared) {
  const int warp = thread_index() / 32, lane = thread_index() % 32;
  barrier();  // Every thread has read the previous sums.
  shared.of_thread[thread_index()] = x;
  warp_barrier();
  Index before = 0;
  for (int i = 0; i < lane; ++i) before += shared.of_thread[32 * warp + i];
  if (lane == 31) shared.of_warp[warp] = before + x;
  barrier();
  for (int w = 0; w < WARPS; ++w) {
    if (w == warp) before += total;
    total += shared.of_warp[w];
  }
  return before;
}

FK_FUNCTION void put(GLOBAL Scheduled& entry, int group, int top, int height, int start, int end) {
  entry.group = group, entry.top = top, entry.height = height, entry.start = start, entry.end = end;
}

FK_FUNCTION void make_schedule(const Scheduling& p, SHARED Sums& shared) {
  Index total = 0;
  for (int index = thread_index(); index - thread_index() < p.runs; index += THREADS) {
    Run run = index < p.runs ? run_of(p, index) : Run{0, 0, 0, true};
    if constexpr (FORM == Groups::lengths) {
      run.start = sum_before(run.valid ? run.end : 0, total, shared), run.end += run.start;
    }
    if (!run.valid || run.start < 0 || run.end > p.rows) {
      fail("a group's rows are out of range or misaligned");
      run.start = run.end = 0;
    }
    if constexpr (FORM == Groups::lengths) {
      if (index < p.runs) put(p.schedule[1 + index], index, 0, 0, run.start, run.end);
    } else {
      const int tiles = ceil_div<Index>(run.end - run.start, TILE_M), band = p.band;
      const Index first = sum_before(tiles, total, shared);
      for (int i = 0; i < tiles && first + i < p.most_tiles; ++i) {
        const int top = i / band * band;
        put(p.schedule[1 + first + i], run.group, first + top, smaller(band, tiles - top),
            run.start + top * TILE_M, run.end);
      }
    }
  }
  // Only groups that overlap, which has been reported, can have too many tiles.
  if (thread_index() == 0) p.schedule[0].end = total <= p.most_tiles ? total : 0;

  bool strays = false;
  for (Index row = thread_index(); FORM == Groups::ids && row < p.rows; row += THREADS)
    strays |= (p.at(row) != -1) & (p.at(row) != p.at(row / ALIGNMENT * ALIGNMENT));
  if (strays) fail("a group does not start at an aligned row");
}
