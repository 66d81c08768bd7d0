// GEMV: y = epilogue(prologue(x) W^T) for x [tokens, DEPTH] and W [outputs, DEPTH], where tokens
// are so few that reading W is all the cost. DEPTH is the GEMV's K; `K` is a router's top-k.
//
// A block takes TOKENS tokens and PAIRS pairs of rows of W. The epilogue says which rows pair up
// (a gate with its partner, the two channels of a rotation), and one thread finishes both.
// The block's warps split DEPTH. Four lanes share a pair, and each holds STAGES vectors of both
// rows of its TILES pairs in registers: a "batch". The first batch is loaded before the previous
// kernel has ended, and each register is refilled as soon as it has been used.
//
// Where one batch covers DEPTH, a block may be PERSISTENT: it takes one set of PAIRS after another,
// and prepares its input only once.
//
// Constants: PERSISTENT, T, DEPTH, TOKENS, WARPS, TILES, STAGES, VECTOR, RESIDENT_BLOCKS,
// TENSOR_CORES, FOLD, TERMS, NORM, and those of the headers. FK_WEIGHTS names the header for the
// weights' format, and FK_PROLOGUE and FK_EPILOGUE those for the input and the results.
#include "portable/few_rows/expert.h"
#include "portable/few_rows/layer.h"
#include FK_WEIGHTS

constexpr int THREADS = 32 * WARPS;
constexpr int PAIRS = 8 * TILES;
constexpr int STAGE_K = 4 * VECTOR;
constexpr int BATCH_K = WARPS * STAGES * STAGE_K;
static_assert(DEPTH % VECTOR == 0 && (!PERSISTENT || (TENSOR_CORES && DEPTH <= BATCH_K)));

using Vector = Pack<T, VECTOR>;

FK_FUNCTION bool within_depth(int k) { return DEPTH % BATCH_K == 0 || k < DEPTH; }

#include FK_PROLOGUE

#include "portable/few_rows/cores.h"
#include FK_EPILOGUE

struct Params {
  Prologue::Params input;
  Choices choices;
  Epilogue::Params output;
  Index works;  // Sets of PAIRS.
};

struct Shared {
  WarpAccumulators accumulators[1 + PERSISTENT][WARPS];  // In turn, which saves a barrier.
  Prologue::Shared prologue;
  Epilogue::Shared epilogue;
};

FK_KERNEL(few_rows, THREADS, RESIDENT_BLOCKS) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), warp = thread / 32, lane = thread % 32;
  const Tokens tokens(p.input.tokens);
  const int first_k = warp * STAGES * STAGE_K + lane % 4 * VECTOR;
  // The pair and the token that this thread finishes.
  const int pair = thread % PAIRS, token = smaller(thread / PAIRS, TOKENS - 1);
  const bool finishes = thread < TOKENS * PAIRS && token < tokens.count;
  const Index expert = begin_with_expert(p.choices, p.input.tokens);
  if (expert < 0) return;

  // While earlier kernels run: everything that does not depend on them.
  const int row = tokens.output_row(token);
  Weights::Source rows[TILES][2];
  Weights weights[STAGES][TILES][2];
  const auto source_of = [&](u32 work, int i) {
    const Epilogue epilogue(p.output, work, pair, row, finishes, expert);
    return Weights::source(epilogue.weight_row(i / 2 * 8 + lane / 4, i % 2), first_k);
  };
  const auto load_weights = [&](int batch, int stage, int i) {
    const int further = batch + stage * STAGE_K;
    const bool within = within_depth(first_k + further);
    weights[stage][i / 2][i % 2] = within ? Weights::at(rows[i / 2][i % 2], further) : Weights{};
  };
  FK_UNROLL
  for (int i = 0; i < 2 * TILES; ++i) {
    rows[i / 2][i % 2] = source_of(block_index(), i);
    FK_UNROLL
    for (int stage = 0; stage < STAGES; ++stage) load_weights(0, stage, i);
  }
  Prologue prologue(p.input, shared.prologue, tokens, block_index() == 0 && thread == 0);
  Core core(lane);

  FK_NO_UNROLL
  for (u32 work = block_index(), round = 0;; work += block_count(), ++round) {
    const bool is_last = !PERSISTENT || work + block_count() >= p.works;
    Epilogue epilogue(p.output, work, pair, row, finishes, expert);
    epilogue.prepare(shared.epilogue, tokens.count);
    if (round == 0) wait_for_predecessors();
    epilogue.load_operands();  // In every thread: behind a branch, the loads would be waited for.
    if (round == 0) prologue.measure_rows(warp, lane);
    FK_UNROLL
    for (int i = 0; PERSISTENT && i < 2 * TILES; ++i)
      rows[i / 2][i % 2] = source_of(is_last ? work : work + block_count(), i);

    FK_NO_UNROLL
    for (int batch = 0; batch < DEPTH; batch += BATCH_K) {
      if (round == 0) core.begin_batch(prologue, batch + first_k);
      FK_UNROLL
      for (int stage = 0; stage < STAGES; ++stage) {
        core.multiply(prologue, weights[stage], stage, batch + first_k + stage * STAGE_K);
        if (is_last && batch + BATCH_K >= DEPTH) continue;
        FK_UNROLL
        for (int i = 0; i < 2 * TILES; ++i)
          load_weights(PERSISTENT ? 0 : batch + BATCH_K, stage, i);
      }
    }

    // The warps' accumulators are added in a fixed order, so results repeat exactly.
    SHARED WarpAccumulators* of_warps = shared.accumulators[round % 2];
    core.publish(of_warps[warp]);
    barrier();
    float first = 0.0f, second = 0.0f, squares = 0.0f;
    if (finishes) {
      FK_UNROLL
      for (int w = 0; w < WARPS; ++w) {
        first += of_warps[w].products[0][token][pair];
        second += of_warps[w].products[1][token][pair];
        if constexpr (SCALES_LAST) squares += of_warps[w].squares[token];
      }
    }
    const float scale = prologue.final_scale(squares);
    epilogue.finish(first * scale, second * scale, shared.epilogue);
    if (is_last) return;
    core.clear_products();
  }
}
