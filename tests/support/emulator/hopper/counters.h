// Stands in for csrc/hopper/counters.h. One cluster runs at a time, so a block that waits for a
// block of another cluster fails, as it could on a GPU that is shared.
#pragma once

inline u32 claim(u32* counter, u32 count) { return (*counter += count) - count; }
inline void announce(u32* counter, u32 count) { *counter += count; }
inline bool is_last_warp(u32* counter, u32 warps) {
  warp_barrier();
  return ballot(thread_index() % 32 == 0 && ++*counter == warps);
}
inline bool is_last_block(u32* counter, u32 blocks) {
  barrier();
  return emulator::block_barrier(thread_index() == 0 && ++*counter == blocks);
}
inline void await_count(const u32* counter, u32 count) { emulator::wait_for_count(counter, count); }
