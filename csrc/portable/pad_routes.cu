// Lays the assignments out in rows that are sorted by expert, with each expert's padded to whole
// tiles. It follows rank_assignments.cu.
//
// A block takes an expert and reads all the ids. One more takes the skipped ids and the last rows.
// Constants: ALIGNMENT, THREADS, and those of the header.
#include "portable/routing/choices.h"
#include "portable/team.h"

struct Params {
  Routes routes;  // Without padding.
  GLOBAL int* offsets;
  GLOBAL int* lengths;
  GLOBAL int* rows;         // Of each assignment, or -1.
  GLOBAL int* tokens;       // In each row, or -1.
  GLOBAL int* assignments;  // The same.
  Index padded_rows;
};

struct Shared {
  float of_warp[THREADS / 32];
};

FK_KERNEL(pad_routes, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int expert = block_index();
  const bool is_spare = expert == p.routes.choices.experts;
  const auto count_of = [&](int i) { return p.routes.offsets[i + 1] - p.routes.offsets[i]; };
  release_successor();
  wait_for_predecessors();

  float tiles = 0.0f;  // A float counts these exactly.
  for (int i = thread_index(); i < expert; i += THREADS) tiles += ceil_div(count_of(i), ALIGNMENT);
  const int start = int(team_sum<THREADS>(tiles, shared.of_warp)) * ALIGNMENT;
  const int count = is_spare ? 0 : count_of(expert);
  const int length = is_spare ? p.padded_rows - start : ceil_div(count, ALIGNMENT) * ALIGNMENT;
  if (thread_index() == 0) p.offsets[expert] = start;
  if (thread_index() == 0 && !is_spare) p.lengths[expert] = length;
  for (int row = start + count + thread_index(); row < start + length; row += THREADS)
    p.tokens[row] = -1, p.assignments[row] = -1;

  for (int assignment = thread_index(); assignment < p.routes.rows; assignment += THREADS) {
    if (p.routes.choices.expert(assignment) != (is_spare ? -1 : expert)) continue;
    const int row = is_spare ? -1 : start + p.routes.rank[assignment];
    p.rows[assignment] = row;
    if (!is_spare) p.tokens[row] = assignment / K, p.assignments[row] = assignment;
  }
}
