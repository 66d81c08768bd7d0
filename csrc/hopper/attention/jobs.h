// What the persistent kernels of attention share: dealing out tiles, loading and multiplying them.
#pragma once
#include "hopper/ring.h"
#include "hopper/tma.h"
#include "hopper/wgmma.h"
#include "portable/attention/summary.h"

struct Jobs {
  Index blocks, count, tiles, heads, all_heads;
  Index section;  // How many heads are worked on together: what they share fits in L2.

  // Under a causal mask the longest jobs of a section come first: the last tiles of queries, which
  // go BACKWARDS, or the first of keys.
  template <bool BACKWARDS>
  FK_FUNCTION Job at(u32 index) const {
    const u32 first = index / u32(tiles * section) * u32(section);
    const u32 size = smaller<u32>(section, all_heads - first);
    const u32 within = index - first * u32(tiles), head = first + within % size;
    const int tile = within / size;
    return {int(head / u32(heads)), int(head % u32(heads)),
            BACKWARDS ? int(tiles) - 1 - tile : tile};
  }

  // A block calls this once for each job that it does.
  FK_FUNCTION u32 next(const Summary& summary) const {
    return blocks + take_ticket(summary.counter, count - 1);
  }
};

// Some tokens of a head, in boxes of 64 channels.
template <int TOKENS, int WIDTH>
struct Tile {
  static constexpr int BOXES = (WIDTH + 63) / 64, BOX_BYTES = TOKENS * 128;
  T boxes[BOXES][TOKENS * 64];

  FK_FUNCTION void load(const TensorMap& map, int batch, int head, int tile, Barrier& full,
                        int channel = 0) {
    FK_UNROLL
    for (int box = 0; box < BOXES; ++box)
      load_box(boxes[box], map, {channel + 64 * box, tile * TOKENS, head, batch}, full);
  }
};

// scores = a warpgroup's 64 tokens of `own` times others^T
template <int OWN, int OTHERS, int WIDTH>
FK_FUNCTION void start_scores(float (&scores)[OTHERS / 2], const Tile<OWN, WIDTH>& own, int group,
                              const Tile<OTHERS, WIDTH>& others) {
  const SharedMatrix<false> left(own.boxes[0] + group * 64 * 64), right(others.boxes);
  wgmma_begin();
  FK_UNROLL
  for (int channel = 0; channel < WIDTH; channel += 16) {
    const int box = channel / 64, bytes = channel % 64 * 2;
    multiply(scores, left + (box * own.BOX_BYTES + bytes), right + (box * others.BOX_BYTES + bytes),
             channel > 0);
  }
  wgmma_commit();
}

// Two fragments of scores are one left operand of the next wgmma.
template <int N>
FK_FUNCTION void round_weights(u32 (&weights)[N], const float (&scores)[2 * N]) {
  FK_UNROLL
  for (int i = 0; i < N; ++i) weights[i] = round_pair<T>(scores[2 * i], scores[2 * i + 1]);
}

// accumulators += weights others
template <int N, int OTHERS, int WIDTH>
FK_FUNCTION void start_weighing(float (&accumulators)[N], u32 (&weights)[OTHERS / 4],
                                const Tile<OTHERS, WIDTH>& others) {
  const SharedMatrix<true> right(others.boxes, others.BOX_BYTES);
  pin(weights), pin(accumulators);
  wgmma_begin();
  FK_UNROLL
  for (int token = 0; token < OTHERS; token += 16)
    multiply(accumulators, weights + token / 4, right + token * 128, true);
  wgmma_commit();
}

// Only the lane that releases a stage reads what travels with it.
template <class Word>
FK_FUNCTION Word received(const Word& word, int lane) {
  return float_as_bits(shuffle(bits_as_float(lane == 0 ? word : 0), 0));
}

FK_FUNCTION Job received(const Job& job, int lane) {
  return {received(job.batch, lane), received(job.head, lane), received(job.tile, lane)};
}

// Once thread 0 has set up the rings: the first GROUPS warpgroups consume, and one thread produces.
template <int GROUPS, class Produce, class Consume>
FK_FUNCTION void take_roles(Produce produce, Consume consume) {
  const int warp = uniform_warp();
  if (thread_index() == 0) publish_barriers();
  barrier();
  wait_for_predecessors();
  if (warp >= 4 * GROUPS) {
    shrink_registers<GROUPS == 2 ? 40 : 32>();
    if (warp == 4 * GROUPS && is_leader()) produce();
  } else {
    grow_registers<GROUPS == 2 ? 232 : 160>();
    consume(warp);
  }
}
