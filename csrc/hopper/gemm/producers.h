// What the warps do that fill the ring.
#pragma once

template <bool TRANSPOSED>
FK_FUNCTION Corner corner(const Tile& tile, int row, Depth at) {
  const int k = FLOATS == FloatForm::tf32 ? at.k / 2 : at.k;
  return {TRANSPOSED ? row : k, TRANSPOSED ? k : row, at.fold, tile.inner, tile.outer};
}

FK_FUNCTION void load_a(const Params& p, Shared& shared, const Tile& tile, Depth at, u32 stage) {
  FK_UNROLL
  for (int row = 0; row < A_ROWS; row += A_BOX) {
    load_box(shared.stages[stage].a + row * TILE_K, p.a,
             corner<A_TRANSPOSED>(tile, tile.row + row, at), shared.ring.full[stage]);
  }
}

FK_FUNCTION void load_b(const Params& p, Shared& shared, const Tile& tile, Depth at, u32 stage) {
  shared.ring.full[stage].arrive_expecting(sizeof(Stage) + Prologue::STAGE_BYTES);
  p.prologue.load_stage(shared.prologue, at.k, stage, shared.ring.full[stage]);
  FK_UNROLL
  for (int column = 0; column < TILE_N; column += B_BOX) {
    if (column / B_BOX % CLUSTER != block_index() % CLUSTER) continue;
    load_box<CLUSTER>(shared.stages[stage].b + column * TILE_K, p.b[tile.weight(column)],
                      corner<B_TRANSPOSED>(tile, tile.weight_row(column), at),
                      shared.ring.full[stage]);
  }
}

// With EARLY_WEIGHTS, the ring's first lap gets its `b` while earlier kernels still run. Returns
// how many stages have.
FK_FUNCTION int load_early(const Params& p, Shared& shared) {
  if constexpr (!EARLY_WEIGHTS) return 0;
  const Tile tile(p.problem, p.first_work(), block_index() % CLUSTER);
  const int stages = smaller(tile.steps, STAGES);
  Depth at(p.problem, tile.first_step);
  for (int stage = 0; stage < stages; ++stage, at.advance(p.problem))
    load_b(p, shared, tile, at, stage);
  return stages;
}

FK_FUNCTION void produce(const Params& p, Shared& shared) {
  int early = load_early(p, shared);
  if (SKINNY && p.problem.works <= p.clusters && p.problem.steps_per_split <= early + LEAD)
    release_successor();
  wait_for_predecessors();
  p.prologue.await_rows();
  Cursor<STAGES> cursor;
  const u32 works = p.problem.work_count();
  for (u32 work = p.first_work(); work < works; work += p.clusters) {
    const Tile tile(p.problem, work, block_index() % CLUSTER);
    Depth at(p.problem, tile.first_step);
    for (int step = 0; step < tile.steps; ++step, at.advance(p.problem), cursor.advance()) {
      if (SKINNY && work + p.clusters >= works && tile.steps - step <= LEAD) release_successor();
      if (EARLY_WEIGHTS && early > 0) {
        --early;
      } else {
        shared.ring.await_empty(cursor);
        load_b(p, shared, tile, at, cursor.stage);
      }
      load_a(p, shared, tile, at, cursor.stage);
    }
  }
  // The block must outlive its peers' arrivals at its barriers.
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, cursor.advance()) shared.ring.await_empty(cursor);
}

// With narrow weights the whole warpgroup produces `b`, and its first thread also loads `a`. With
// EARLY_WEIGHTS it does so only once the ring's first lap has its weights.
FK_FUNCTION void produce_expanded(const Params& p, Shared& shared) {
  Cursor<STAGES> cursor;
  bool has_waited = !EARLY_WEIGHTS;
  if (has_waited) wait_for_predecessors();
  const auto load_rows = [&](const Tile& tile, int step, u32 stage) {
    Depth at(p.problem, 0);
    at.k = (tile.first_step + step) * TILE_K;
    shared.ring.full[stage].arrive_expecting(sizeof(Stage::a) + Prologue::STAGE_BYTES);
    p.prologue.load_stage(shared.prologue, at.k, stage, shared.ring.full[stage]);
    load_a(p, shared, tile, at, stage);
  };
  const auto begin = [&](const Tile& tile, int step) {
    shared.ring.await_empty(cursor);
    if (has_waited && thread_index() % 128 == 0) load_rows(tile, step, cursor.stage);
    return shared.stages[cursor.stage].b;
  };
  // The consumers fence these stores, since here a fence would wait for the next scales too.
  const auto end = [&](u32 work, const Tile& tile, int step) {
    if (SKINNY && work + p.clusters >= p.problem.works && tile.steps - step <= NARROW_LEAD)
      release_successor();
    if (thread_index() % 32 == 0) shared.ring.full[cursor.stage].arrive();
    if (!has_waited && step + 1 == smaller(tile.steps, STAGES)) {
      if (thread_index() % 128 == 0) {
        wait_for_predecessors();
        p.prologue.await_rows();
        for (int early = 0; early <= step; ++early) load_rows(tile, early, early);
      }
      has_waited = true;
      warp_barrier();
    }
    cursor.advance();
  };
  p.narrow.expand(p, shared.narrow, shared.narrow_barriers, begin, end);
}

// Scales may have any strides, which TMA could not follow.
FK_FUNCTION void produce_scales(const Params& p, Shared& shared, int thread) {
  Cursor<STAGES> cursor;
  const u32 works = p.problem.work_count();
  for (u32 work = block_index() / CLUSTER; work < works; work += p.clusters) {
    const Tile tile(p.problem, work, block_index() % CLUSTER);
    const ScaleFetcher<32 * SPARE_WARPS> fetcher(p.problem, tile, thread);
    FK_NO_UNROLL
    for (int step = 0; step < tile.steps; ++step, cursor.advance()) {
      Barrier& full = shared.ring.full[cursor.stage];
      shared.ring.await_empty(cursor);
      fetcher.fetch(shared.scales[cursor.stage], p.problem, tile, step,
                    [](float* to, const float* from) { copy_word(to, from); });
      count_words_at(full);
      warp_barrier();
      if (is_leader()) full.arrive();
    }
  }
}
