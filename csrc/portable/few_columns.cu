// few_rows.cu for weights that are stored transposed, as [DEPTH, outputs]. Each token has its own
// group of blocks.
//
// A block takes a strip of the outputs, LANES vectors wide, all the way down. Each thread holds one
// vector of STAGES consecutive rows, and refills each register as soon as it has been used.
// The columns that the epilogue pairs are NEIGHBOURS, or in different halves of the strip.
// Constants: T, DEPTH, WARPS, LANES, STAGES, RESIDENT_BLOCKS, NEIGHBOURS, and the headers'.
constexpr int TOKENS = 1;

#include "portable/few_rows/expert.h"
#include "portable/few_rows/layer.h"

constexpr int THREADS = 32 * WARPS, WIDTH = 16 / sizeof(W);
constexpr int COLUMNS = LANES * WIDTH, PAIRS = COLUMNS / 2;
constexpr int BATCH_K = THREADS / LANES * STAGES;
static_assert(DEPTH % STAGES == 0 && PAIRS <= THREADS);

constexpr int VECTOR = STAGES;  // Of the input.
using Vector = Pack<T, VECTOR>;

FK_FUNCTION bool within_depth(int k) { return DEPTH % BATCH_K == 0 || k < DEPTH; }

#include FK_PROLOGUE

#include FK_EPILOGUE

struct Params {
  Prologue::Params input;
  Index depth_strides[2];
  Choices choices;
  Epilogue::Params output;
};

struct Shared {
  float accumulators[WARPS][COLUMNS];
  Prologue::Shared prologue;
  Epilogue::Shared epilogue;
};

FK_KERNEL(few_columns, THREADS, RESIDENT_BLOCKS) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), column = thread % LANES * WIDTH;
  const int first_k = thread / LANES * STAGES;
  const int pair = thread % PAIRS;
  const Tokens tokens(p.input.tokens);
  const Index expert = begin_with_expert(p.choices, p.input.tokens);
  if (expert < 0) return;

  // While earlier kernels run: everything that does not depend on them.
  Epilogue epilogue(p.output, block_index(), pair, tokens.output_row(0), thread < PAIRS, expert);
  const bool second = !NEIGHBOURS && column >= PAIRS;
  const Index stride = second ? p.depth_strides[1] : p.depth_strides[0];
  const WeightRow top = NEIGHBOURS ? epilogue.weight_row(column / 2, 0, WIDTH / 2)
                        : second   ? epilogue.weight_row(column - PAIRS, 1, WIDTH)
                                   : epilogue.weight_row(column, 0, WIDTH);
  Pack<W, WIDTH> weights[STAGES];
  const auto load_weights = [&](int k, int stage) {
    weights[stage] = {};
    if (within_depth(k)) load_streaming(weights[stage].words, top.weights + (k + stage) * stride);
  };
  FK_UNROLL
  for (int stage = 0; stage < STAGES; ++stage) load_weights(first_k, stage);
  Prologue prologue(p.input, shared.prologue, tokens, block_index() == 0 && thread == 0);
  epilogue.prepare(shared.epilogue, tokens.count);

  wait_for_predecessors();
  epilogue.load_operands();
  prologue.measure_rows(thread / 32, thread % 32);
  Vector next = prologue.load_raw(0, first_k);

  float accumulators[WIDTH] = {};
  FK_NO_UNROLL
  for (int batch = 0; batch < DEPTH; batch += BATCH_K) {
    const bool more = batch + BATCH_K < DEPTH;
    const Vector x = next;
    if (more) next = prologue.load_raw(0, batch + BATCH_K + first_k);
    FK_UNROLL
    for (int stage = 0; stage < STAGES; ++stage) {
      FK_UNROLL
      for (int n = 0; n < WIDTH; ++n) accumulators[n] += x[stage] * weights[stage][n];
      if (more) load_weights(batch + BATCH_K + first_k, stage);
    }
  }

  // The accumulators are added in a fixed order, so results repeat exactly.
  FK_UNROLL
  for (int n = 0; n < WIDTH; ++n) {
    FK_UNROLL
    for (int mask = LANES; mask < 32; mask *= 2)
      accumulators[n] += shuffle_xor(accumulators[n], mask);
    if (thread % 32 < LANES) shared.accumulators[thread / 32][column + n] = accumulators[n];
  }
  barrier();
  float members[2] = {};
  FK_UNROLL
  for (int n = 0; n < 2 * WARPS; ++n)
    members[n % 2] +=
        shared.accumulators[n / 2][NEIGHBOURS ? 2 * pair + n % 2 : n % 2 * PAIRS + pair];
  epilogue.finish(members[0], members[1], shared.epilogue);
}
