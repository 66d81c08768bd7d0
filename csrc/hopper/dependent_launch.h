// Programmatic dependent launch: a kernel starts, and loads its weights, while earlier ones run.
//
// Several kernels are then in flight at once. Before wait_for_predecessors() a kernel may write
// nothing, and may read only what its launch lists as `early`. Every block must wait, or a later
// kernel's wait would not cover the earlier ones.
#pragma once

// The next kernel may start once every block of this one has called this.
FK_FUNCTION void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }

FK_FUNCTION void wait_for_predecessors() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Asks for memory to be brought into L2, which is coherent: the memory may still be being written.
// The address and the size are multiples of 16.
FK_FUNCTION void prefetch(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}
