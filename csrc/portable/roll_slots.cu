// In place, cache[slot] = cache[slot + 1], and the last slot takes `values`.
//
// A block owns a strip of VECTORS vectors through all the slots, and walks along it. Each of the
// CACHES has a group of blocks.
// Constants: T, CACHES, RANK, VECTORS, VECTOR, ITEMS, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> values[CACHES];
  Rows<T> caches[CACHES];  // Slot 0.
  Index slots;
  Index slot_stride;
};

FK_KERNEL(roll_slots, THREADS, 1) {
  const Place place = p.shape.locate(block_index());
  const int channel = thread_index() % VECTORS * VECTOR;
  const Row<const T> values = pick(p.values, block_group()).at(place);
  const Row<T> top = pick(p.caches, block_group()).at(place);
  const auto row = [&](Index slot) { return Row<T>{top.data + slot * p.slot_stride, top.step}; };
  release_successor();
  wait_for_predecessors();

  constexpr int SLOTS_AT_ONCE = THREADS / VECTORS;
  for (Index first = 0; first < p.slots; first += ITEMS * SLOTS_AT_ONCE) {
    Pack<T, VECTOR> moved[ITEMS] = {};
    const auto slot = [&](int item) {
      return first + item * SLOTS_AT_ONCE + thread_index() / VECTORS;
    };
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (slot(item) + 1 < p.slots) moved[item] = row(slot(item) + 1).load<VECTOR>(channel);
      if (slot(item) + 1 == p.slots) moved[item] = values.load<VECTOR>(channel);
    }
    barrier();  // A slot is overwritten only once its neighbour's thread has read it.
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (slot(item) < p.slots) row(slot(item)).store(channel, moved[item]);
    }
  }
}
