// A block's loops over K. A "slice" of a step is what one mma() sums: 16 elements.
#pragma once

constexpr int SLICES = TILE_K / 16;

struct Warp {
  const int lane = u32(thread_index()) % 32;
  const int place = u32(thread_index()) / (32 * TILE_WARPS);  // Of its tile, among the block's.
  const int row = u32(thread_index()) / 32 % TILE_WARPS * 16 * STRIPS;
};

// Fills the ring, a step at a time. Past the last step it reads nothing.
struct Feeder {
  const Problem& problem;
  Shared& shared;
  const Tile& own;
  const ScaleFetcher<32 * TILE_WARPS> scales;
  Copier<TILE_M, A_TRANSPOSED> a;
  WeightCopier b[B_PANELS];
  Depth at;
  int step = 0, stage = 0;

  // All but one of the stages start to fill.
  FK_FUNCTION Feeder(const Params& p, Shared& shared, const Tile& first, const Tile& own)
      : problem(p.problem),
        shared(shared),
        own(own),
        scales(problem, own, u32(thread_index()) % (32 * TILE_WARPS)),
        at(problem, own.first_step) {
    a.aim(p.a, first, first.row, first.end_row);
    FK_UNROLL
    for (int i = 0; i < B_PANELS; ++i) b[i].aim(p, first, i * PANEL_COLUMNS);
    FK_NO_UNROLL
    for (int i = 1; i < STAGES; ++i) start(0, 1);
  }

  // One of so many `shares` of a step's copies.
  FK_FUNCTION void start(int share, int shares) {
    const int depth = step < own.steps ? problem.depth - at.k : 0;
    a.start(shared.stages[stage].a, at, depth, share, shares);
    FK_UNROLL
    for (int i = 0; i < B_PANELS; ++i)
      b[i].start(shared.stages[stage].b[i], at, depth, share, shares);
    if (share + 1 < shares) return;
    if (SCALED && step < own.steps) {
      scales.fetch(shared.scales[stage][Warp().place], problem, own, step,
                   [](float* to, const float* from) { copy_word(to, from); });
    }
    commit_copies();
    at.advance(problem), ++step, stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
};

// A warp's operands for one slice.
struct Slice {
  u32 a[STRIPS][4], b[TILE_N / 16][4];

  FK_FUNCTION void load(const Stage& stage, const Warp& warp, int slice) {
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip)
      stage.a.get<true>(a[strip], warp.row + 16 * strip, 16 * slice, warp.lane);
    FK_UNROLL
    for (int column = 0; column < TILE_N; column += 16) {
      const int row = warp.place * PANEL_COLUMNS + column % PANEL_COLUMNS;
      stage.b[column / PANEL_COLUMNS].get<false>(b[column / 16], row, 16 * slice, warp.lane);
    }
  }

  FK_FUNCTION void round_to_tf32() {
    FK_UNROLL
    for (int n = 0; n < 4 * STRIPS; ++n) a[n / 4][n % 4] = as_tf32(a[n / 4][n % 4]);
    FK_UNROLL
    for (int n = 0; n < TILE_N / 4; ++n) b[n / 4][n % 4] = as_tf32(b[n / 4][n % 4]);
  }
};

// sums += a strip of one slice's `a` times another's `b`.
FK_FUNCTION void multiply(Accumulators& sums, const u32 (&a)[4], const Slice& of_b) {
  FK_UNROLL
  for (int i = 0; i < TILE_N / 8; ++i) {
    const u32 b[] = {of_b.b[i / 2][i % 2 * 2], of_b.b[i / 2][i % 2 * 2 + 1]};
    if constexpr (SCALED) {
      mma_e4m3(sums + 4 * i, a, b);
    } else if constexpr (FLOATS == FloatForm::tf32) {
      mma_tf32(sums + 4 * i, a, b);
    } else {
      mma<T>(sums + 4 * i, a, b);
    }
  }
}

// Each slice is loaded while the one before is multiplied, also from one step to the next. So the
// block meets before a step's last slice, and the copies are spread over the others.
FK_FUNCTION void sum_overlapping(Accumulators (&accumulators)[STRIPS], Feeder& feeder,
                                 const Shared& shared, const Warp& warp, int steps) {
  Slice slices[2];
  int stage = 0;
  await_copies<STAGES - 2>();
  barrier();
  slices[0].load(shared.stages[stage], warp, 0);
  FK_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    FK_UNROLL
    for (int i = 0; i < SLICES; ++i) {
      if (i + 1 == SLICES) {
        await_copies<STAGES - 2>();
        barrier();
        stage = stage + 1 == STAGES ? 0 : stage + 1;
      }
      slices[1 - i % 2].load(shared.stages[stage], warp, (i + 1) % SLICES);
      if (i + 1 < SLICES) feeder.start(i, SLICES - 1);
      if (FLOATS == FloatForm::tf32) slices[i % 2].round_to_tf32();
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip)
        multiply(accumulators[strip], slices[i % 2].a[strip], slices[i % 2]);
    }
  }
}

// A step of split floats is a slice of each term.
FK_FUNCTION void add_terms(Accumulators (&accumulators)[STRIPS], const Stage& stage,
                           const Warp& warp) {
  Slice terms[TERMS];
  FK_UNROLL
  for (int term = 0; term < TERMS; ++term) terms[term].load(stage, warp, term);
  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) {
    Accumulators products = {};
    FK_UNROLL
    for (int i = 0; i < TERM_PAIRS; ++i)
      multiply(products, terms[term_of_a(i)].a[strip], terms[term_of_b(i)]);
    FK_UNROLL
    for (int n = 0; n < TILE_N / 2; ++n) accumulators[strip][n] += products[n];
  }
}

FK_FUNCTION void add_scaled(Accumulators (&accumulators)[STRIPS], const Stage& stage,
                            const RunScales* runs, const Warp& warp, bool is_last) {
  FK_UNROLL
  for (int run = 0; run < RUNS; ++run) {
    Accumulators products[STRIPS] = {};
    FK_UNROLL
    for (int i = 0; i < SLICES / RUNS; ++i) {
      Slice slice;
      slice.load(stage, warp, run * SLICES / RUNS + i);
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip) multiply(products[strip], slice.a[strip], slice);
    }
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip)
      Factors<false, TILE_N>(runs[run], warp.row + 16 * strip, 0, warp.lane)
          .apply(accumulators[strip], products[strip]);
  }
  FK_UNROLL
  for (int strip = 0; is_last && strip < STRIPS; ++strip)
    Factors<true, TILE_N>(runs[0], warp.row + 16 * strip, 0, warp.lane)
        .apply(accumulators[strip], accumulators[strip]);
}

// For products that need registers of their own, or weights that do. Warps have fewer rows here, so
// there are more of them to hide one another's loads.
FK_FUNCTION void sum_by_steps(Accumulators (&accumulators)[STRIPS], Feeder& feeder,
                              const Shared& shared, const Warp& warp, int steps) {
  FK_NO_UNROLL
  for (int step = 0, at = 0; step < steps; ++step, at = at + 1 == STAGES ? 0 : at + 1) {
    await_copies<STAGES - 2>();
    barrier();
    feeder.start(0, 1);
    if constexpr (SCALED) {
      add_scaled(accumulators, shared.stages[at], shared.scales[at][warp.place], warp,
                 step + 1 == steps);
    } else if constexpr (FLOATS == FloatForm::split) {
      add_terms(accumulators, shared.stages[at], warp);
    } else {
      FK_UNROLL
      for (int i = 0; i < SLICES; ++i) {
        Slice slice;
        slice.load(shared.stages[at], warp, i);
        FK_UNROLL
        for (int strip = 0; strip < STRIPS; ++strip)
          multiply(accumulators[strip], slice.a[strip], slice);
      }
    }
  }
}
