// Stops the program if an earlier launch has noted a cache position that is out of range.
// Constants: NOTES, THREADS.

struct Params {
  GLOBAL const int* notes[NOTES];
};

FK_KERNEL(report_slots, THREADS, 1) {
  release_successor();
  wait_for_predecessors();
  for (int i = thread_index(); i < NOTES; i += THREADS) {
    if (*pick(p.notes, i)) fail("a cache position is out of range");
  }
}
