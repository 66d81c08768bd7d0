// Stands in for hopper/ on devices where kernels never overlap and blocks form no clusters.
#pragma once

FK_FUNCTION void release_successor() {}
FK_FUNCTION void wait_for_predecessors() {}
FK_FUNCTION void prefetch(GLOBAL const void*, u32) {}

FK_FUNCTION void cluster_announce() {}
FK_FUNCTION void cluster_await_peers() {}

// Only named, in code for devices with clusters.
FK_FUNCTION bool is_last_block(GLOBAL u32*, u32) { return false; }

struct Mailbox {
  static FK_FUNCTION void open(u32) {}
  static FK_FUNCTION void send(SHARED void*, int, float, float = 0.0f, float = 0.0f) {}
  static FK_FUNCTION void await_all() {}
};
