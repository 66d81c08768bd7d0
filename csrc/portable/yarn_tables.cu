// The cosines and sines by which YaRN rotates each pair of channels, for consecutive positions.
//
// Angles are whole numbers, of which 2^64 make a turn. Their products wrap as angles do, so a far
// position is as accurate as a near one. A thread makes one entry of each table.
// Constants: PAIRS, THREADS.

using u64 = unsigned long;
static_assert(sizeof(u64) == 8);

struct Params {
  Index speeds[PAIRS];
  Index first_position, tokens;
  Real multiplier;
  GLOBAL float* cos;
  GLOBAL float* sin;
};

FK_KERNEL(yarn_tables, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  if (item / PAIRS >= p.tokens) return;

  const u64 position = p.first_position + item / PAIRS;
  const u64 turns = position * u64(pick(p.speeds, item % PAIRS));
  const float angle = int(u32(turns >> 32)) * (6.28318531f / 4294967296.0f);
  p.cos[item] = p.multiplier * cosf(angle);
  p.sin[item] = p.multiplier * sinf(angle);
}
