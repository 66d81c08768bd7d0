// Copies each row of `from` to the same place in `to`; if INDEXED, moved along the slot axis to
// where `positions` says. A thread copies one vector.
// Constants: T, Position, INDEXED, RANK, VECTORS (in a row), VECTOR, THREADS.
#include "portable/rows.h"

struct Params {
  Shape shape;
  Rows<const T> from;
  Rows<T> to;  // If INDEXED, slot 0 for every row.
  Rows<const Position> positions;
  Index slots;
  Index slot_stride;
  Index wrap;
};

FK_KERNEL(copy_rows, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (item / VECTORS >= p.shape.rows) return;
  const Place place = p.shape.locate(item / VECTORS);
  const Index channel = item % VECTORS * VECTOR;

  const auto values = p.from.at(place).load<VECTOR>(channel);
  Row<T> to = p.to.at(place);
  if constexpr (INDEXED) {
    const Index slot = checked_slot(*p.positions.at(place).data, p.slots, p.wrap);
    if (slot < 0) return;
    to.data += slot * p.slot_stride;
  }
  to.store(channel, values);
}
