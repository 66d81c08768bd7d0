// y = epilogue(a b^T) for 16-bit a [M, K] and b [N, K], either of them stored
// transposed, or if SCALED for e4m3 ones with K contiguous. portable/gemm/ describes
// batches, parts and the epilogue.
//
// Blocks are persistent. One thread keeps TMA filling a ring of stages, and two
// warpgroups multiply. They either share each tile's rows, or, if PING_PONG, take whole tiles in
// turn, so that one's epilogue runs beside the other's main loop. The blocks of a cluster have
// tiles one above the other, and each loads a share of b for all.
//
// Constants: A_TRANSPOSED, B_TRANSPOSED, PING_PONG, STAGES, STAGED_OUTPUT, and the headers'.
#include "hopper/gemm/rotation.h"
#include "hopper/ring.h"
#include "hopper/tma.h"
#include "hopper/wgmma.h"
#include "portable/gemm/scales.h"

constexpr int CONSUMER_WARPS = 8, SCALE_WARPS = 2;
constexpr int GROUP_ROWS = PING_PONG ? TILE_M : TILE_M / 2;
constexpr int STRIPS = GROUP_ROWS / 64;  // A warp has 16 rows of each 64.
constexpr int A_BOX = A_TRANSPOSED ? 64 : TILE_M, B_BOX = B_TRANSPOSED ? 64 : TILE_N / 2;
constexpr int BOX_BYTES = 64 * TILE_K * sizeof(T);
constexpr int PRODUCER_REGISTERS = STRIPS * TILE_N > 256 ? 24 : 40;
static_assert(TILE_K == 64 && (INTERLEAVED || OUTPUT_COLUMNS % B_BOX == 0));
static_assert(!(SCALED && PING_PONG) && (!QUANTISES || OUTPUT_COLUMNS == 128));

#include "hopper/gemm/staged_output.h"

struct Params {
  TensorMap a, b[WEIGHTS], y[PARTS + 2 * (GATE_PASS == GatePass::forward)];
  Problem problem;
  RopeEpilogue rotation;
  Quantiser quantiser;
  GatePair products;
  Index clusters;
};

struct Stage {
  T a[TILE_M * TILE_K], b[TILE_N * TILE_K];
};

struct Shared {
  Stage stages[STAGES];
  StagedOutput::Shared output[CONSUMER_WARPS];
  RunScales scales[STAGES][RUNS];
  Ring<STAGES> ring;
};

template <bool TRANSPOSED>
FK_FUNCTION Corner corner(const Tile& tile, int row, Depth at) {
  return {TRANSPOSED ? row : at.k, TRANSPOSED ? at.k : row, at.fold, tile.inner, tile.outer};
}

FK_FUNCTION void produce(const Params& p, Shared& shared) {
  const int rank = block_index() % CLUSTER;
  Cursor<STAGES> cursor;
  const u32 works = p.problem.work_count();
  for (u32 work = block_index() / CLUSTER; work < works; work += p.clusters) {
    const Tile tile(p.problem, work, rank);
    Depth at(p.problem, tile.first_step);
    for (int step = 0; step < tile.steps; ++step, at.advance(p.problem), cursor.advance()) {
      Stage& stage = shared.stages[cursor.stage];
      Barrier& full = shared.ring.full[cursor.stage];
      shared.ring.await_empty(cursor);
      full.arrive_expecting(sizeof(Stage));
      FK_UNROLL
      for (int row = 0; row < TILE_M; row += A_BOX) {
        load_box(stage.a + row * TILE_K, p.a, corner<A_TRANSPOSED>(tile, tile.row + row, at), full);
      }
      FK_UNROLL
      for (int column = 0; column < TILE_N; column += B_BOX) {
        if (column / B_BOX % CLUSTER != rank) continue;
        load_box<CLUSTER>(stage.b + column * TILE_K, p.b[tile.weight(column)],
                          corner<B_TRANSPOSED>(tile, tile.weight_row(column), at), full);
      }
    }
  }
  // The block must outlive its peers' arrivals at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, cursor.advance()) shared.ring.await_empty(cursor);
}

// Scales may have any strides, which TMA could not follow.
FK_FUNCTION void produce_scales(const Params& p, Shared& shared, int thread) {
  Cursor<STAGES> cursor;
  const u32 works = p.problem.work_count();
  for (u32 work = block_index() / CLUSTER; work < works; work += p.clusters) {
    const Tile tile(p.problem, work, block_index() % CLUSTER);
    const ScaleFetcher<32 * SCALE_WARPS> fetcher(p.problem, tile, thread);
    FK_NO_UNROLL
    for (int step = 0; step < tile.steps; ++step, cursor.advance()) {
      Barrier& full = shared.ring.full[cursor.stage];
      shared.ring.await_empty(cursor);
      fetcher.fetch(shared.scales[cursor.stage], p.problem, tile, step,
                    [](float* to, const float* from) { load_word(to, from); });
      count_words_at(full);
      warp_barrier();
      if (is_leader()) full.arrive();
    }
  }
}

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
    output.store(p.problem, p.y[2], tile, row, strip, plain(OUTPUT_COLUMNS / 8), as_it_is);
  }
  const auto result = [&](int i) { return activated(accumulators, biases, i, output.lane); };
  output.store(p.problem, p.y[tile.part], tile, row, strip, result, as_it_is);
}

FK_FUNCTION void consume(const Params& p, Shared& shared, int warp, int lane) {
  Consumer consumer(shared, warp, lane);
  Accumulators accumulators[STRIPS];
  const u32 clusters = p.clusters, works = p.problem.work_count();
  const u32 first_work = block_index() / CLUSTER + (PING_PONG ? consumer.group * clusters : 0);
  for (u32 work = first_work; work < works; work += PING_PONG ? 2 * clusters : clusters) {
    const Tile tile(p.problem, work, block_index() % CLUSTER);
    const int row = tile.row + consumer.first_row + warp % 4 * 16;
    if (PING_PONG && work >= clusters) {
      consumer.cursor.skip(Tile(p.problem, work - clusters).steps);
      await_turn(consumer.group);
    }
    // Past the end of a group, a warpgroup leaves the tensor cores to the other.
    if (ROW_GROUPS && !PING_PONG && tile.row + consumer.first_row >= tile.end_row) {
      consumer.skip(tile);
      continue;
    }
    const Biases biases =
        SCALED ? consumer.sum_scaled(accumulators, p.problem, tile, row)
               : consumer.sum(accumulators, p.problem, tile, row, work + clusters < works);

    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      pin(accumulators[strip]);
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

FK_KERNEL(gemm, 32 * (CONSUMER_WARPS + 4), 1) {
  FK_LARGE_SHARED(Shared, shared);
  const int warp = uniform_warp();
  release_successor();
  if (thread_index() == 0) {
    prefetch_map(p.a), prefetch_map(p.b[0]);
    shared.ring.initialise((PING_PONG ? 4 : CONSUMER_WARPS) * CLUSTER, 1 + SCALED * SCALE_WARPS);
    publish_barriers();
  }
  barrier();
  if (CLUSTER > 1) cluster_announce(), cluster_await_peers();
  wait_for_predecessors();

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS && is_leader()) produce(p, shared);
    if (SCALED && warp >= CONSUMER_WARPS + 4 - SCALE_WARPS)
      produce_scales(p, shared, thread_index() % (32 * SCALE_WARPS));
  } else {
    grow_registers<(504 - PRODUCER_REGISTERS) / 2>();
    consume(p, shared, warp, thread_index() % 32);
  }
}
