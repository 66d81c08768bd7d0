// Stands in for csrc/hopper/tma.h. Copies finish at once.
#pragma once
#include "hopper/barriers.h"

using emulator::TensorMap;

struct Corner {
  int at[5];
};

inline u16* swizzled(const void* address, int row_bytes) {
  const size_t bits = size_t(address);
  return reinterpret_cast<u16*>(bits ^ (bits >> 7 & (row_bytes / 16 - 1)) << 4);
}

// Calls `move(element in shared memory, element in the tensor or null)` for a whole box.
template <class Move>
void each_in_box(const void* shared, const TensorMap& map, Corner corner, Move move) {
  const int bytes = map.byte_strides[0];
  if (size_t(shared) % (8 * bytes * map.box[0])) fail("misaligned box");
  for (int i = 0; i < map.box[0] * map.box[1]; ++i) {
    char* element = map.address;
    for (int axis = 0; axis < 5 && element; ++axis) {
      const Index at = corner.at[axis] + (axis == 0   ? i % map.box[0]
                                          : axis == 1 ? i / map.box[0]
                                                      : 0);
      element = at < map.sizes[axis] ? element + at * map.byte_strides[axis] : nullptr;
    }
    move(*swizzled(static_cast<const char*>(shared) + bytes * i, bytes * map.box[0]),
         reinterpret_cast<u16*>(element));
  }
}

template <int BLOCKS = 1>
void load_box(void* shared, const TensorMap& map, Corner corner, Barrier& barrier) {
  for (int rank = 0; rank < BLOCKS; ++rank) {
    const auto there = [&](void* here) {
      return BLOCKS > 1 ? emulator::in_peer(here, rank) : here;
    };
    each_in_box(there(shared), map, corner, [&](u16& to, u16* from) {
      to = from ? *from : 0;
      if (map.byte_strides[0] == 4) (u32&)to = from ? as_tf32(*(u32*)from) : 0;
    });
    static_cast<Barrier*>(there(&barrier))
        ->count(0, -map.byte_strides[0] * map.box[0] * map.box[1]);
  }
}

inline void store_box(const void* shared, const TensorMap& map, Corner corner) {
  each_in_box(shared, map, corner, [](u16& from, u16* to) {
    if (to) *to = from;
  });
}

inline void load_bytes(void* shared, const void* address, u32 bytes, Barrier& barrier) {
  if ((size_t(shared) | size_t(address) | bytes) % 16) fail("misaligned bytes");
  memcpy(shared, address, bytes);
  barrier.count(0, -bytes);
}

inline void count_words_at(Barrier&) {}
inline void store_nothing() {}
inline void prefetch_map(const TensorMap&) {}
inline void publish_to_tma() {}
template <int>
void await_stores() {}

inline void store_fragments(void* row, const u32* words) {
  const emulator::Message* lanes = emulator::exchange({words[0], words[1], words[2], words[3]});
  const int lane = thread_index() % 32;
  for (int t = 0; t < 4; ++t) static_cast<u32*>(row)[t] = lanes[lane % 8 * 4 + t].words[lane / 8];
}
