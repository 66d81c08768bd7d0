// Stands in for hopper/ on devices where kernels never overlap and blocks form no clusters.
#pragma once

FK_FUNCTION void release_successor() {}
FK_FUNCTION void wait_for_predecessors() {}
FK_FUNCTION void prefetch(const void*, u32) {}

FK_FUNCTION void cluster_announce() {}
FK_FUNCTION void cluster_await_peers() {}
FK_FUNCTION void cluster_barrier() { barrier(); }
FK_FUNCTION void store_in_peer(float* shared, int, float value) { *shared = value; }
