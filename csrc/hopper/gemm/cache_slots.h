// Where the results go that are heads for a cache: each row to the slot that its position names.
//
// fail() is a call, which would make every wgmma of the kernel synchronous. So a position out of
// range is only skipped and noted here, and report_slots.cu stops the program.
// Constants: CACHED_WIDTH (of a head, or 0 if there is no cache), Position.
#pragma once

struct CacheSlots {
  // A row counts tokens along two axes, such as batch and step.
  struct Part {
    struct {
      T* data;  // Slot 0, or null if this result is stored as usual.
      Index outer_stride, inner_stride, head_stride;
    } cache;
    struct {
      const Position* data;
      Index outer_stride, inner_stride;
    } positions;
    Index inner_tokens, slots, slot_stride, wrap;

    // The place of a row's first head, or -1 if its position is out of range.
    FK_FUNCTION Index locate(u32 row) const {
      const u32 outer = row / u32(inner_tokens), inner = row % u32(inner_tokens);
      const Index position =
          positions.data[outer * positions.outer_stride + inner * positions.inner_stride];
      const Index slot = wrap && position < 0 ? position + slots : position;
      const Index first = outer * cache.outer_stride + inner * cache.inner_stride;
      return slot < 0 || slot >= slots ? -1 : first + slot * slot_stride;
    }

    FK_FUNCTION T* channel(u32 column) const {
      constexpr u32 WIDTH = CACHED_WIDTH ? CACHED_WIDTH : 1;
      return cache.data + column / WIDTH * cache.head_stride + column % WIDTH;
    }
  } parts[CACHED_WIDTH ? PARTS : 1];
  int* has_strayed;

  FK_FUNCTION bool takes(int part) const { return CACHED_WIDTH && parts[part].cache.data; }

  // By one warp of the launch.
  FK_FUNCTION void note_strays(u32 rows, int lane) const {
    bool strays = false;
    FK_NO_UNROLL
    for (u32 i = lane; i < PARTS * rows; i += 32)
      strays |= takes(i % PARTS) && parts[i % PARTS].locate(i / PARTS) < 0;
    strays = ballot(strays);
    if (lane == 0) *has_strayed = strays;
  }
};
