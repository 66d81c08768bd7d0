// Where the results go that are heads for a cache: each row to the slot that its position names.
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

    FK_FUNCTION Index position(u32 row) const { return positions.data[offset(positions, row)]; }

    FK_FUNCTION void store(Index position, u32 row, u32 column, const Pack<T, 8>& vector) const {
      constexpr u32 WIDTH = CACHED_WIDTH ? CACHED_WIDTH : 1;
      const Index slot = checked_slot(position, slots, wrap);
      T* head = cache.data + offset(cache, row) + column / WIDTH * cache.head_stride;
      if (slot >= 0) store_as(head + slot * slot_stride + column % WIDTH, vector);
    }

    template <class Strides>
    FK_FUNCTION Index offset(const Strides& x, u32 row) const {
      return row / u32(inner_tokens) * x.outer_stride + row % u32(inner_tokens) * x.inner_stride;
    }
  } parts[CACHED_WIDTH ? PARTS : 1];

  FK_FUNCTION bool takes(int part) const { return CACHED_WIDTH && parts[part].cache.data; }
};
