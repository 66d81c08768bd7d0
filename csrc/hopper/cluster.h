// Clusters: consecutive blocks that run at the same time and can write each other's shared memory.
#pragma once

// A peer's shared memory exists only once the peer has started. So every thread announces itself
// first thing, and awaits its peers before the first store_in_peer().
FK_FUNCTION void cluster_announce() { asm volatile("barrier.cluster.arrive.relaxed;"); }
FK_FUNCTION void cluster_await_peers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

FK_FUNCTION void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

// Stores to the place in block `rank` of the cluster that `shared` is in this block.
FK_FUNCTION void store_in_peer(float* shared, int rank, float value) {
  u32 address = static_cast<u32>(__cvta_generic_to_shared(shared));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}
