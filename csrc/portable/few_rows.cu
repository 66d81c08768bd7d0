// GEMV: y = epilogue(prologue(x) W^T) for x [tokens, DEPTH] and W [outputs, DEPTH], where tokens
// are so few that reading W is all the cost. DEPTH is the GEMV's K; `K` is a router's top-k.
//
// A block takes TOKENS tokens and PAIRS pairs of rows of W. The epilogue says which rows pair up
// (a gate with its partner, the two channels of a rotation), and one thread finishes both.
// The block's warps split DEPTH. Four lanes share a pair, and each holds STAGES vectors of both
// rows of its TILES pairs in registers: a "batch". The first batch is loaded before the previous
// kernel has ended, and each register is refilled as soon as it has been used.
//
// Constants: T, DEPTH, TOKENS, WARPS, TILES, STAGES, VECTOR, RESIDENT_BLOCKS, TENSOR_CORES, FOLD,
// TERMS, NORM, and those of the headers. FK_WEIGHTS names the header for the weights' format, and
// FK_PROLOGUE and FK_EPILOGUE those for the input and the results.
#include "portable/few_rows/expert.h"
#include "portable/few_rows/layer.h"
#include FK_WEIGHTS

constexpr int THREADS = 32 * WARPS;
constexpr int PAIRS = 8 * TILES;
constexpr int STAGE_K = 4 * VECTOR;
constexpr int BATCH_K = WARPS * STAGES * STAGE_K;
static_assert(DEPTH % VECTOR == 0);

using Vector = Pack<T, VECTOR>;

FK_FUNCTION bool within_depth(int k) { return DEPTH % BATCH_K == 0 || k < DEPTH; }

#include FK_PROLOGUE

#include "portable/few_rows/cores.h"
#include FK_EPILOGUE

struct Params {
  Prologue::Params input;
  Choices choices;
  Epilogue::Params output;
};

struct Shared {
  WarpAccumulators accumulators[WARPS];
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
  Epilogue epilogue(p.output, block_index(), pair, tokens.output_row(token), finishes, expert);
  Weights::Source rows[TILES][2];
  Weights weights[STAGES][TILES][2];
  const auto load_weights = [&](int batch, int stage, int row) {
    const int further = batch + stage * STAGE_K;
    const bool within = within_depth(first_k + further);
    weights[stage][row / 2][row % 2] =
        within ? Weights::at(rows[row / 2][row % 2], further) : Weights{};
  };
  FK_UNROLL
  for (int i = 0; i < 2 * TILES; ++i) {
    rows[i / 2][i % 2] = Weights::source(epilogue.weight_row(i / 2 * 8 + lane / 4, i % 2), first_k);
    FK_UNROLL
    for (int stage = 0; stage < STAGES; ++stage) load_weights(0, stage, i);
  }
  Prologue prologue(p.input, shared.prologue, tokens, block_index() == 0 && thread == 0);
  epilogue.prepare(shared.epilogue, tokens.count);

  wait_for_predecessors();
  epilogue.load_operands();  // In every thread: behind a branch, the loads would be waited for.
  prologue.measure_rows(warp, lane);

  Core core(lane);
  FK_NO_UNROLL
  for (int batch = 0; batch < DEPTH; batch += BATCH_K) {
    core.begin_batch(prologue, batch + first_k);
    FK_UNROLL
    for (int stage = 0; stage < STAGES; ++stage) {
      const int k = batch + first_k + stage * STAGE_K;
      core.multiply(prologue, weights[stage], stage, k);
      if (batch + BATCH_K >= DEPTH) continue;
      FK_UNROLL
      for (int i = 0; i < 2 * TILES; ++i) load_weights(batch + BATCH_K, stage, i);
    }
  }

  // The warps' accumulators are added in a fixed order, so results repeat exactly.
  core.publish(shared.accumulators[warp]);
  barrier();
  float first = 0.0f, second = 0.0f, squares = 0.0f;
  if (finishes) {
    FK_UNROLL
    for (int w = 0; w < WARPS; ++w) {
      first += shared.accumulators[w].products[0][token][pair];
      second += shared.accumulators[w].products[1][token][pair];
      if constexpr (SCALES_LAST) squares += shared.accumulators[w].squares[token];
    }
  }
  const float scale = prologue.final_scale(squares);
  epilogue.finish(first * scale, second * scale, shared.epilogue);
}
