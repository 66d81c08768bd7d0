// A grouped GEMM's schedule, by one block.
// Constants: those of the header.
#include "portable/gemm/scheduling.h"

struct Params {
  Scheduling scheduling;
};

FK_KERNEL(schedule_groups, THREADS, 1) {
  FK_SHARED(Sums, shared);
  release_successor();
  wait_for_predecessors();
  make_schedule(p.scheduling, shared);
}
