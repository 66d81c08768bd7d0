// TMA: asynchronous copies of boxes between global and shared memory.
//
// In shared memory a box's rows are 64 or 128 bytes, and their 16-byte vectors are swizzled. What
// lies outside the tensor loads as zero and is not stored.
#pragma once
#include "hopper/barriers.h"

struct alignas(64) TensorMap {
  Index opaque[16];
};

// A box's first element, innermost axis first.
struct Corner {
  int at[5];
};

#define FK_BOX(map, corner)                                                              \
  "l"(&map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]), \
      "r"(corner.at[4])

FK_FUNCTION void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// With several BLOCKS, the box goes to the same place, and counts at the same barrier, in each.
template <int BLOCKS = 1>
FK_FUNCTION void load_box(void* shared, const TensorMap& map, Corner corner, Barrier& barrier) {
  if constexpr (BLOCKS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::FK_BOX(map, corner),
        "r"(shared_address(shared)), "r"(shared_address(&barrier))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%6], [%0, {%1, %2, %3, %4, %5}], [%7], %8;" ::FK_BOX(map, corner),
        "r"(shared_address(shared)), "r"(shared_address(&barrier)), "h"(u16((1 << BLOCKS) - 1))
        : "memory");
  }
}

// Both addresses and the length are multiples of 16.
FK_FUNCTION void load_bytes(void* shared, const void* address, u32 bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(address), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// The barrier's current phase also waits for this thread's calls of copy_word().
FK_FUNCTION void count_words_at(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Each thread that has written part of a box calls this before the box is stored.
FK_FUNCTION void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FK_FUNCTION void store_box(const void* shared, const TensorMap& map, Corner corner) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::FK_BOX(map, corner),
      "r"(shared_address(shared))
      : "memory");
}

// Counts as a store for await_stores().
FK_FUNCTION void store_nothing() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until no more than PENDING of this thread's stores still read shared memory.
template <int PENDING>
FK_FUNCTION void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores four 8 x 8 fragments. Lane l gives the address of row l % 8 of fragment l / 8.
FK_FUNCTION void store_fragments(void* row, const u32* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}
