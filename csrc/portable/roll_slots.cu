// In place, cache[slot] = cache[slot + 1], and the last slot takes `values`.
//
// A block owns a strip of VECTORS vectors through all the slots, and walks along it.
// Constants: T, RANK, VECTORS, VECTOR, ITEMS, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> values;
  Rows<T> cache;  // Slot 0.
  Index slots;
  Index slot_stride;
};

FK_KERNEL(roll_slots, THREADS, 1) {
  const Place place = p.shape.locate(block_index());
  const int channel = thread_index() % VECTORS * VECTOR;
  const auto row = [&](Index slot) {
    return Row<T>{p.cache.at(place).data + slot * p.slot_stride, p.cache.step};
  };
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
      if (slot(item) + 1 == p.slots) moved[item] = p.values.at(place).load<VECTOR>(channel);
    }
    barrier();  // A slot is overwritten only once its neighbour's thread has read it.
    FK_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
      if (slot(item) < p.slots) row(slot(item)).store(channel, moved[item]);
    }
  }
}
