// y = epilogue(a b^T) for 16-bit a [M, K] and b [N, K], either of them stored
// transposed, or if SCALED for e4m3 ones with K contiguous, or for FLOATS in either of their forms.
// portable/gemm/ describes batches, parts and the epilogue.
//
// Blocks are persistent. One thread keeps TMA filling a ring of stages, and two
// warpgroups multiply. They either share each tile's rows, or, if PING_PONG, take whole tiles in
// turn, so that one's epilogue runs beside the other's main loop. The blocks of a cluster have
// tiles one above the other, and each loads a share of b for all.
//
// A SKINNY GEMM has few rows, so all its time is reading b. Its blocks have one warpgroup, and
// may take half a multiprocessor each, which lets the next launch read its own weights while this
// one finishes.
//
// Constants: A_TRANSPOSED, B_TRANSPOSED, PING_PONG, SKINNY, A_ROWS (of a tile, that are loaded),
// STAGES, STAGED_OUTPUT, GATHERS (its splits), EARLY_WEIGHTS, ROW_SUMS, the headers of the PROLOGUE
// and of NARROW_WEIGHTS, and the headers'.
#include "ampere/fragments.h"
#include "ampere/gemm/rotation.h"
#include "ampere/gemm/split_floats.h"
#include "hopper/ring.h"
#include "hopper/tma.h"
#include "hopper/wgmma.h"
#include "portable/gemm/scales.h"
#include NARROW_WEIGHTS
#include PROLOGUE

constexpr int CONSUMER_WARPS = SKINNY ? 4 : 8;
constexpr int SPARE_WARPS = 2;  // These load scales, or sum the rows of `a`.
constexpr int GROUP_ROWS = PING_PONG || SKINNY ? TILE_M : TILE_M / 2;
constexpr int STRIPS = GROUP_ROWS / 64;  // A warp has 16 rows of each 64.
constexpr int A_BOX = A_TRANSPOSED ? 64 : A_ROWS, B_BOX = B_TRANSPOSED ? 64 : TILE_N / 2;
constexpr int BOX_BYTES = 64 * TILE_K * sizeof(T);
constexpr int LEAD = 2;  // If SKINNY, the steps left to ask for when the next launch may start.
constexpr int NARROW_LEAD = 8;  // The same, for steps left to expand.
constexpr bool CLUSTER_SUM = SKINNY && SPLIT;
constexpr int PRODUCER_REGISTERS = NarrowWeights::ARE_USED              ? 72
                                   : STRIPS * TILE_N > 256 && !ROW_SUMS ? 24
                                                                        : 40;
constexpr int CONSUMER_REGISTERS =
    SKINNY ? 256 - PRODUCER_REGISTERS : (504 - PRODUCER_REGISTERS) / 2;
static_assert(TILE_K == 64 && (INTERLEAVED || OUTPUT_COLUMNS % B_BOX == 0));
static_assert(FLOATS != FloatForm::split || (STRIPS == 1 && !PING_PONG && STAGES >= TERMS));
static_assert(!(SCALED && PING_PONG) && (!QUANTISES || OUTPUT_COLUMNS == 128));

#include "hopper/gemm/cluster_sum.h"
#include "hopper/gemm/low_rank.h"
#include "hopper/gemm/partials.h"
#include "hopper/gemm/row_sums.h"
#include "hopper/gemm/staged_output.h"

struct Params {
  TensorMap a, b[WEIGHTS], y[PARTS + (1 + GATED) * (GATE_PASS == GatePass::forward)];
  Problem problem;
  RopeEpilogue rotation;
  Quantiser quantiser;
  GatePair products;
  Partials partials;
  RowSums row_sums;
  Prologue prologue;
  CacheSlots slots;
  NarrowWeights narrow;
  Adapters adapters[WEIGHTS];
  SplitFloats floats;
  Index clusters;

  // The blocks of a cluster that sums have the splits of one tile.
  FK_FUNCTION u32 first_work() const {
    if constexpr (!CLUSTER_SUM) return block_index() / CLUSTER;
    const u32 splits = problem.splits;
    return block_index() % splits * (u32(clusters) / splits) + block_index() / splits;
  }
};

// Past A_ROWS a wgmma reads on into `b`. Those rows of the result are never stored.
struct Stage {
  T a[A_ROWS * TILE_K], b[TILE_N * TILE_K];
};

struct Shared {
  Stage stages[STAGES];
  StagedOutput::Shared output[CONSUMER_WARPS];
  NarrowWeights::Shared narrow;
  NarrowWeights::Barriers narrow_barriers;
  RunScales scales[STAGES][RUNS];
  Ring<STAGES> ring;
  Prologue::Shared prologue;
  Mailbox mailbox;
};

#include "hopper/gemm/producers.h"

#include "hopper/gemm/main_loops.h"

FK_FUNCTION void store_staged(const Params& p, StagedOutput& output, const Tile& tile, int row,
                              int strip, const Accumulators& accumulators, const Biases& biases) {
  const auto as_it_is = [](int) {};
  const auto plain = [&](int first) {
    return [&, first](int i) { return biased(accumulators, biases, first + i, output.lane); };
  };
  if constexpr (GATE_PASS == GatePass::backward) {
    output.store(p.problem, p.y[0], tile, row, strip, plain(0), [&](int column) {
      output.differentiate(p.problem, p.products, tile, row + 64 * strip, column);
    });
    return;
  }
  if constexpr (GATE_PASS == GatePass::forward) {
    output.store(p.problem, p.y[1], tile, row, strip, plain(0), as_it_is);
    if (GATED)
      output.store(p.problem, p.y[1 + GATED], tile, row, strip, plain(OUTPUT_COLUMNS / 8),
                   as_it_is);
  }
  const auto result = [&](int i) { return activated(accumulators, biases, i, output.lane); };
  output.store(p.problem, p.y[tile.part], tile, row, strip, result, as_it_is);
}

FK_FUNCTION void consume(const Params& p, Shared& shared, int warp, int lane) {
  Consumer consumer(shared, p.slots, warp, lane);
  Accumulators accumulators[STRIPS];
  const u32 clusters = p.clusters, works = p.problem.work_count();
  const u32 first_work = p.first_work() + (PING_PONG ? consumer.group * clusters : 0);
  for (u32 work = first_work; work < works; work += PING_PONG ? 2 * clusters : clusters) {
    Tile tile(p.problem, work, block_index() % CLUSTER);
    const int row = CLUSTER_SUM ? ClusterSum(p.problem).row_of(warp)
                                : tile.row + consumer.first_row + warp % 4 * 16;
    FK_UNROLL
    for (int strip = 0; ADAPTERS > 0 && strip < STRIPS; ++strip) {
      const int multiplied = tile.row + consumer.first_row + warp % 4 * 16 + 64 * strip;
      start_with_adapters(accumulators[strip], p.adapters, p.problem, tile, multiplied, lane);
    }
    if (PING_PONG && work >= clusters) {
      consumer.cursor.skip(Tile(p.problem, work - clusters).steps);
      await_turn(consumer.group);
    }
    // Past the end of a group, a warpgroup leaves the tensor cores to the other.
    if (ROW_GROUPS && !PING_PONG && tile.row + consumer.first_row >= tile.end_row) {
      consumer.skip(tile);
      continue;
    }
    if constexpr (HEAD_WIDTH > 0 && EARLY_WEIGHTS) p.rotation.prefetch(p.problem, tile, row, lane);
    consumer.output.locate_slots(tile, row);
    Pair squares[STRIPS];
    const Biases biases = consumer.multiply_tile<Prologue>(accumulators, squares, p.problem, tile,
                                                           row, work + clusters < works);
    if constexpr (FLOATS == FloatForm::split)
      p.floats.finish(accumulators[0], tile, p.problem, row, lane);

    if constexpr (GATHERS) {
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip) pin(accumulators[strip]);
      if (row >= tile.end_row ||
          !p.partials.gather(p.problem, tile, warp, lane, accumulators, squares))
        continue;
      tile.split = 0;
    }
    if constexpr (CLUSTER_SUM) {
      ClusterSum(p.problem).add_up(accumulators[0], squares[0], shared.stages, shared.mailbox, warp,
                                   lane);
      tile.split = 0;
    }
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      pin(accumulators[strip]);
      if (SKINNY && row + 64 * strip >= tile.end_row) break;
      p.prologue.scale(accumulators[strip], squares[strip], p.problem.depth);
      if constexpr (HEAD_WIDTH > 0)
        p.rotation.apply(p.problem, tile, row + 64 * strip, lane, accumulators[strip], biases);
      if constexpr (QUANTISES) {
        consumer.output.store_quantised(p.problem, p.quantiser, p.y[0], tile, row + 64 * strip,
                                        accumulators[strip], biases);
      } else if constexpr (STAGED_OUTPUT) {
        store_staged(p, consumer.output, tile, row, strip, accumulators[strip], biases);
      } else {
        store_directly(p.problem, tile, row + 64 * strip, lane, accumulators[strip], biases);
      }
    }
  }
  if (STAGED_OUTPUT && is_leader()) await_stores<0>();
}

FK_KERNEL(gemm, 32 * (CONSUMER_WARPS + 4), 1 + SKINNY) {
  FK_LARGE_SHARED(Shared, shared);
  const int warp = uniform_warp();
  if (!SKINNY && !ROW_GROUPS) release_successor();
  if (thread_index() == 0) {
    prefetch_map(p.a), prefetch_map(p.b[0]);
    constexpr int READERS = (PING_PONG ? 4 : CONSUMER_WARPS) + ROW_SUMS * SPARE_WARPS;
    shared.ring.initialise(READERS * CLUSTER,
                           1 + SCALED * SPARE_WARPS + NarrowWeights::ARE_USED * 4);
    if (CLUSTER_SUM) shared.mailbox.open(ClusterSum(p.problem).bytes_to_receive());
    shared.narrow_barriers.initialise();
    publish_barriers();
  }
  barrier();
  if (CLUSTER > 1) cluster_announce(), cluster_await_peers();
  if (ROW_GROUPS) wait_for_predecessors(), release_successor();  // So the next can read the routes.

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if constexpr (NarrowWeights::ARE_USED) {
      produce_expanded(p, shared);
    } else {
      if (warp == CONSUMER_WARPS && is_leader()) produce(p, shared);
    }
    if (CACHED_WIDTH && warp == CONSUMER_WARPS + 1 && block_index() == 0) {
      wait_for_predecessors();
      p.slots.note_strays(p.problem.rows, thread_index() % 32);
    }
    if constexpr (SKINNY) {
      if (CLUSTER_SUM) warp_barrier(), cluster_announce(), cluster_await_peers();
    } else if (const int box = warp - (CONSUMER_WARPS + 4 - SPARE_WARPS); box >= 0) {
      wait_for_predecessors();
      if (SCALED) produce_scales(p, shared, thread_index() % (32 * SPARE_WARPS));
      if (ROW_SUMS) p.row_sums.add_up(p.problem, shared, p.clusters, box);
    }
  } else {
    const u32 claimed = p.prologue.claim_first();
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_predecessors();
    p.prologue.normalise(shared.prologue, claimed);
    consume(p, shared, warp, thread_index() % 32);
  }
}
