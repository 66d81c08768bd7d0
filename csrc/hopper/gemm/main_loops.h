// A warpgroup's main loops over K. Each loop also loads the biases and the inputs, where
// that costs it least.
#pragma once

// A warp's place in its block, and in the ring.
struct Consumer {
  Shared& shared;
  const int group, lane;
  const int first_row;  // Its warpgroup's, in a tile.
  Cursor<STAGES> cursor;
  StagedOutput output;

  FK_FUNCTION Consumer(Shared& shared, const CacheSlots& slots, int warp, int lane)
      : shared(shared),
        group(warp / 4),
        lane(lane),
        first_row(PING_PONG ? 0 : group * GROUP_ROWS),
        output(shared.output[warp], slots, lane) {}

  FK_FUNCTION void skip(const Tile& tile) {
    for (int step = 0; step < tile.steps; ++step, cursor.advance()) {
      shared.ring.await_full(cursor);
      shared.ring.release<CLUSTER>(cursor, lane);
    }
  }

  // Only a `Norm` that scales last gives `squares`.
  template <class Norm>
  FK_FUNCTION Biases multiply_tile(Accumulators (&accumulators)[STRIPS], Pair (&squares)[STRIPS],
                                   const Problem& p, const Tile& tile, int row, bool passes_turn) {
    if constexpr (Norm::SCALES_LAST) {
      return sum_weighing<Norm>(accumulators, squares, p, tile, row, passes_turn);
    } else if constexpr (FLOATS == FloatForm::split) {
      return sum_terms(accumulators[0], p, tile, row);
    } else {
      return SCALED ? sum_scaled(accumulators, p, tile, row)
                    : sum(accumulators, p, tile, row, passes_turn);
    }
  }

 private:
  FK_FUNCTION Biases load_early(const Problem& p, const Tile& tile, int row) {
    const Biases biases(p, tile, lane);
    if constexpr (STAGED_OUTPUT) {
      output.inputs.load_early(p, tile, row);
      output.inputs.prefetch<StagedInputs::EARLY ? HELD_INPUT : -1>(p, tile, row);
    }
    return biases;
  }

  using Fragments = u32[TILE_K / 16][STRIPS][4];  // A warp's rows of `a`, for one step.

  template <class Norm>
  FK_FUNCTION void load_weighed(Fragments& a, typename Norm::Squares (&squares)[STRIPS]) {
    const int own_row = first_row + thread_index() / 32 % 4 * 16 + lane % 16;
    shared.ring.await_full(cursor);
    FK_UNROLL
    for (int n = 0; n < TILE_K / 16 * STRIPS; ++n) {
      const int k = n / STRIPS * 16, strip = n % STRIPS;
      const T* of_row = shared.stages[cursor.stage].a + (own_row + 64 * strip) * TILE_K;
      load_fragments<false>(a[k / 16][strip], of_row + ((k + lane / 16 * 8) ^ lane % 8 * 8));
      squares[strip].add(a[k / 16][strip]);
      Norm::weigh(a[k / 16][strip], shared.prologue, cursor.stage, k, lane);
    }
  }

  // While a step's wgmmas run, the next step's rows are loaded into the other fragments.
  template <class Norm>
  FK_FUNCTION Biases sum_weighing(Accumulators (&accumulators)[STRIPS], Pair (&sums)[STRIPS],
                                  const Problem& p, const Tile& tile, int row, bool passes_turn) {
    const Biases biases = load_early(p, tile, row);
    typename Norm::Squares squares[STRIPS];
    const auto take_step = [&](int step, Fragments& a, Fragments& next) {
      const Cursor<STAGES> current = cursor;
      const SharedMatrix<B_TRANSPOSED> b(shared.stages[cursor.stage].b, BOX_BYTES);
      if (NarrowWeights::ARE_USED) publish_to_tma();
      FK_UNROLL
      for (int n = 0; n < TILE_K / 16 * STRIPS; ++n) pin(a[n / STRIPS][n % STRIPS]);
      wgmma_begin();
      FK_UNROLL
      for (int n = 0; n < TILE_K / 16 * STRIPS; ++n) {
        const int k = n / STRIPS * 16, strip = n % STRIPS;
        multiply(accumulators[strip], a[k / 16][strip], b + k * (B_TRANSPOSED ? 128 : 2),
                 step > 0 || k > 0);
      }
      wgmma_commit();
      cursor.advance();
      if (step + 1 < tile.steps) load_weighed<Norm>(next, squares);
      wgmma_await<0>();
      shared.ring.release<CLUSTER>(current, lane);
    };
    Fragments even, odd;
    load_weighed<Norm>(even, squares);
    FK_NO_UNROLL
    for (int step = 0; step < tile.steps; step += 2) {
      take_step(step, even, odd);
      if (step + 1 == tile.steps) break;
      take_step(step + 1, odd, even);
    }
    if (PING_PONG && passes_turn) pass_turn(1 - group);
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) sums[strip] = squares[strip].sums(lane);
    return biases;
  }

  FK_FUNCTION Biases sum(Accumulators (&accumulators)[STRIPS], const Problem& p, const Tile& tile,
                         int row, bool passes_turn) {
    shared.ring.await_full(cursor);
    multiply_stage(accumulators, ADAPTERS > 0);
    const Biases biases = load_early(p, tile, row);

    // A stage is released one step late, so that the tensor cores always have work queued.
    Cursor<STAGES> previous = cursor;
    cursor.advance();
    FK_NO_UNROLL
    for (int step = 1; step < tile.steps; ++step, previous = cursor, cursor.advance()) {
      shared.ring.await_full(cursor);
      multiply_stage(accumulators, true);
      wgmma_await<1>();
      shared.ring.release<CLUSTER>(previous, lane);
    }
    if (PING_PONG && passes_turn) pass_turn(1 - group);
    wgmma_await<0>();
    shared.ring.release<CLUSTER>(previous, lane);
    return biases;
  }

  // Three steps hold the terms of the same floats. A stage is released after its last product.
  FK_FUNCTION Biases sum_terms(Accumulators& accumulators, const Problem& p, const Tile& tile,
                               int row) {
    FK_UNROLL
    for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] = 0.0f;
    FK_NO_UNROLL
    for (int step = 0; step < tile.steps; step += TERMS) {
      Cursor<STAGES> held[TERMS];
      FK_UNROLL
      for (int term = 0; term < TERMS; ++term, cursor.advance())
        shared.ring.await_full(held[term] = cursor);
      Accumulators products;
      wgmma_begin();
      FK_UNROLL
      for (int i = 0; i < TERM_PAIRS; ++i) {
        const SharedMatrix<A_TRANSPOSED> a(
            shared.stages[held[term_of_a(i)].stage].a + first_row * TILE_K, BOX_BYTES);
        const SharedMatrix<B_TRANSPOSED> b(shared.stages[held[term_of_b(i)].stage].b, BOX_BYTES);
        FK_UNROLL
        for (int k = 0; k < TILE_K; k += 16)
          multiply(products, a + k * (A_TRANSPOSED ? 128 : 2), b + k * (B_TRANSPOSED ? 128 : 2),
                   i + k > 0);
        if (i == 1 || i >= 4) wgmma_commit();
      }
      wgmma_await<2>(), shared.ring.release<CLUSTER>(held[0], lane);
      wgmma_await<1>(), shared.ring.release<CLUSTER>(held[1], lane);
      wgmma_await<0>(), shared.ring.release<CLUSTER>(held[2], lane);
      pin(products);
      FK_UNROLL
      for (int n = 0; n < TILE_N / 2; ++n) accumulators[n] += products[n];
    }
    return load_early(p, tile, row);
  }

  // A run's products need registers of their own, so the tile is multiplied a PIECE at a time.
  // While one warpgroup scales a piece, the other has the tensor cores. That scaling must be short,
  // so all else is done while the warpgroup's own wgmmas run.
  FK_FUNCTION Biases sum_scaled(Accumulators (&accumulators)[STRIPS], const Problem& p,
                                const Tile& tile, int row) {
    constexpr int PIECE = TILE_N > 192 ? TILE_N / 2 : TILE_N;
    constexpr int PIECES = TILE_N / PIECE, ROUNDS = RUNS * STRIPS * PIECES;
    const int own_row = row - tile.row;
    if constexpr (STAGED_OUTPUT) output.inputs.prefetch<-1>(p, tile, row);
    FK_UNROLL
    for (int n = 0; n < STRIPS * TILE_N / 2; ++n) accumulators[n % STRIPS][n / STRIPS] = 0.0f;

    SharedMatrix<false> a(nullptr), b(nullptr);
    const auto await_stage = [&] {
      const Stage& stage = shared.stages[cursor.stage];
      a = stage.a + first_row * TILE_K, b = stage.b;
      shared.ring.await_full(cursor);
    };
    Cursor<STAGES> previous = cursor;
    await_stage();
    FK_NO_UNROLL
    for (int left = tile.steps; left > 0; --left) {
      const RunScales* runs = shared.scales[cursor.stage];
      FK_UNROLL
      for (int i = 0; i < ROUNDS; ++i) {
        const int run = i / (STRIPS * PIECES), strip = i / PIECES % STRIPS,
                  column = i % PIECES * PIECE;
        float products[PIECE / 2];
        wgmma_begin();
        FK_UNROLL
        for (int k = 0; k < RUN_NUMBERS; k += 32) {
          const int byte = run * RUN_NUMBERS + k;
          multiply_fp8(products, a + (strip * BOX_BYTES + byte), b + (column * STEP_NUMBERS + byte),
                       k > 0);
        }
        wgmma_commit();
        if (i == 0 && left < tile.steps) {
          warp_barrier();
          shared.ring.release<CLUSTER>(previous, lane);
        }
        const Factors<false, PIECE> factors(runs[run], own_row + 64 * strip, column, lane);
        if (i + 1 == ROUNDS && left > 1) previous = cursor, cursor.advance(), await_stage();
        wgmma_await<0>();
        pin(products);
        factors.apply(accumulators[strip], products);
        pin(accumulators[strip]);
      }
    }
    const Biases biases(p, tile, lane);
    if constexpr (STAGED_OUTPUT) output.inputs.load_early(p, tile, row);
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      Factors<true, TILE_N>(shared.scales[cursor.stage][0], own_row + 64 * strip, 0, lane)
          .apply(accumulators[strip], accumulators[strip]);
      pin(accumulators[strip]);
    }
    warp_barrier();
    shared.ring.release<CLUSTER>(cursor, lane);
    cursor.advance();
    return biases;
  }

  FK_FUNCTION void multiply_stage(Accumulators (&accumulators)[STRIPS], bool adds) const {
    const Stage& stage = shared.stages[cursor.stage];
    const SharedMatrix<A_TRANSPOSED> a(stage.a + first_row * TILE_K, BOX_BYTES);
    const SharedMatrix<B_TRANSPOSED> b(stage.b, BOX_BYTES);
    if (NarrowWeights::ARE_USED) publish_to_tma();  // The tensor cores read as TMA does.
    wgmma_begin();
    FK_UNROLL
    for (int k = 0; k < TILE_K; k += 16) {
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip) {
        const auto rows = a + (strip * BOX_BYTES + k * (A_TRANSPOSED ? 128 : 2));
        const auto columns = b + k * (B_TRANSPOSED ? 128 : 2);
        if constexpr (FLOATS == FloatForm::tf32) {
          multiply_tf32(accumulators[strip], rows, columns, adds || k > 0);
        } else {
          multiply(accumulators[strip], rows, columns, adds || k > 0);
        }
      }
    }
    wgmma_commit();
  }
};
