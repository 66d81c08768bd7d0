// Counters in global memory, through which the blocks of one launch wait for each other's results.
// A launch lists them as `zeroed`.
#pragma once

// Returns the counter as it was.
FK_FUNCTION u32 claim(u32* counter, u32 count) { return atomicAdd(counter, count); }

// Whoever sees the new count also sees what this thread has stored, and what the threads that it
// has met at a barrier had stored before that.
FK_FUNCTION void announce(u32* counter, u32 count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// The warp announces itself, and learns whether it is the last of so many. If so, it can read what
// they have stored.
FK_FUNCTION bool is_last_warp(u32* counter, u32 warps) {
  u32 before = 0;
  warp_barrier();
  if (thread_index() % 32 == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(counter)
                 : "memory");
  warp_barrier();
  return __shfl_sync(~0u, before, 0) == warps - 1;
}

// The same, for a whole block.
FK_FUNCTION bool is_last_block(u32* counter, u32 blocks) {
  barrier();
  return __syncthreads_or(thread_index() < 32 && is_last_warp(counter, blocks));
}

// Afterwards this thread, and TMA on its behalf, can read what has been announced.
FK_FUNCTION void await_count(const u32* counter, u32 count) {
  for (u32 seen = 0; seen < count;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
