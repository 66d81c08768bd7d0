// Clusters: consecutive blocks that run at the same time and can write each other's shared memory.
#pragma once
#include "hopper/barriers.h"

// A peer's shared memory exists only once the peer has started. So every thread announces itself,
// and awaits its peers before it sends anything.
FK_FUNCTION void cluster_announce() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FK_FUNCTION void cluster_await_peers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

FK_FUNCTION u32 peer_address(const void* shared, int rank) {
  u32 address = shared_address(shared);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Counts the bytes that peers send to a block, once. Unlike a barrier of the cluster it needs no
// fence, which costs about a microsecond.
struct Mailbox {
  Barrier barrier;

  // One thread opens it, before it announces itself.
  FK_FUNCTION void open(u32 bytes) {
    barrier.initialise(1);
    barrier.arrive_expecting(bytes);
    publish_barriers();
  }

  // Stores to the place in block `rank` that `shared` is in this block.
  FK_FUNCTION void send(void* shared, int rank, float value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                     peer_address(shared, rank)),
                 "r"(peer_address(this, rank)), "f"(value)
                 : "memory");
  }

  // The same, for sixteen bytes.
  FK_FUNCTION void send(void* shared, int rank, float a, float b, float c, float d = 0.0f) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
        "[%1];" ::"r"(peer_address(shared, rank)),
        "r"(peer_address(this, rank)), "f"(a), "f"(b), "f"(c), "f"(d)
        : "memory");
  }

  FK_FUNCTION void await_all() { barrier.wait(0); }
};
