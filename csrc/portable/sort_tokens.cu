// For few assignments, all that rank_assignments.cu, scatter_rows.cu and schedule_groups.cu do.
//
// Every block reads all the ids. A block copies one token to the rows of its K assignments, and one
// more block gives the offsets and the schedule.
// Constants: T, RANK, VECTORS (in a row), VECTOR, MOST_ASSIGNMENTS, and those of the headers.
#include "portable/gemm/scheduling.h"
#include "portable/routing/choices.h"
#include "portable/rows.h"

constexpr int HELD = smaller(ceil_div(VECTORS, THREADS), 8);  // Vectors, by a thread.

struct Params {
  Shape shape;
  Rows<const T> x;
  Choices choices;
  GLOBAL T* y;
  GLOBAL int* offsets;
  GLOBAL int* rank;
  Scheduling scheduling;
};

struct Shared {
  alignas(16) u32 experts[MOST_ASSIGNMENTS];  // Those that are skipped, or spare, have the highest.
  int rows[K];
  Sums sums;
};

FK_FUNCTION void give_offsets(const Params& p, SHARED const Shared& shared, int assignments) {
  for (u32 expert = thread_index(); expert <= p.choices.experts; expert += THREADS) {
    int lower = 0;
    for (int first = 0; first < assignments; first += 4) {
      const auto others = load<4>(shared.experts + first);
      FK_UNROLL
      for (int i = 0; i < 4; ++i) lower += others.words[i] < expert;
    }
    p.offsets[expert] = lower;
  }
}

// A warp takes an assignment.
FK_FUNCTION void find_rows(const Params& p, SHARED Shared& shared, int token, int assignments) {
  const int lane = thread_index() % 32;
  for (int choice = thread_index() / 32; choice < K; choice += WARPS) {
    const int own = token * K + choice;
    const u32 expert = shared.experts[own];
    int lower = 0, rank = 0;
    for (int other = lane; other - lane < assignments; other += 32) {
      lower += count_bits(ballot(shared.experts[other] < expert));
      rank += count_bits(ballot(shared.experts[other] == expert && other < own));
    }
    if (lane == 0) p.rank[own] = rank, shared.rows[choice] = expert == ~0u ? -1 : lower + rank;
  }
}

FK_KERNEL(sort_tokens, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int assignments = p.shape.rows * K, token = int(block_index()) - 1;
  const Row<const T> x = p.x.at(p.shape.locate(token < 0 ? 0 : token));
  Pack<T, VECTOR> held[HELD];
  const auto load_from = [&](int first) {
    FK_UNROLL
    for (int i = 0; i < HELD; ++i)
      held[i] = x.load<VECTOR>(smaller(first + i * THREADS, VECTORS - 1) * VECTOR);
  };
  release_successor();
  wait_for_predecessors();

  load_from(thread_index());
  for (int i = thread_index(); i < ceil_div(assignments, 32) * 32; i += THREADS)
    shared.experts[i] = i < assignments ? u32(p.choices.expert(i)) : ~0u;
  barrier();
  if (token < 0) {
    give_offsets(p, shared, assignments);
    barrier();
    return make_schedule(p.scheduling, shared.sums);
  }
  find_rows(p, shared, token, assignments);
  barrier();
  for (int first = thread_index(); first < VECTORS; first += HELD * THREADS) {
    if (first >= THREADS) load_from(first);
    FK_UNROLL
    for (int n = 0; n < K * HELD; ++n) {
      const Index row = shared.rows[n / HELD], vector = first + n % HELD * THREADS;
      if (row >= 0 && vector < VECTORS)
        store(p.y + (row * VECTORS + vector) * VECTOR, held[n % HELD]);
    }
  }
}
