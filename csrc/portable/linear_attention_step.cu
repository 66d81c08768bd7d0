// One token of linear attention, with its gates, on a state that is updated in place. If it
// CONVOLVES, its queries, keys and values are channels of a short convolution that it also does.
//
// Several blocks read the history of a query and a key. The last of them moves it on.
// Constants: T, Gate, Beta, Rate, GateBias, Skip, State, Out, GROUP (the heads that share a key),
// STATE_ROWS and STATE_COLUMNS (of a vector), SIGMOID_BETA, CONVOLVES, and those of the headers.
#include "portable/recurrence/columns.h"
#include "portable/recurrence/convolution.h"

constexpr int INPUTS = 2 * ROWS + COLUMNS, TURNS = ceil_div(INPUTS, THREADS);

struct Params {
  FourAxes<const T> heads[3];  // Query, key and value, unless it CONVOLVES.
  Convolution convolution;
  Index first_channels[3];  // Of those three, in the convolution.
  GLOBAL u32* counters;     // Of the blocks that have read a key head's history.
  FourAxes<const Gate> gate;
  FourAxes<const Beta> beta;  // Null for the time step. The next three may be null too.
  FourAxes<const Rate> log_rate;
  FourAxes<const GateBias> gate_bias;
  FourAxes<const Skip> skip;
  FourAxes<State> state;
  FourAxes<Out> output;
  Index head_count;
  Real scale, eps;
};

struct Shared {
  Token token;
  float inputs[INPUTS];  // The query and the key as they come, and the block's values.
};

// One of a block's inputs.
struct Place {
  bool is_key, is_value, exists;
  int head, column;

  FK_FUNCTION Place(int input, int value_head, int first_column)
      : is_key(input / ROWS == 1), is_value(input >= 2 * ROWS) {
    head = is_value ? value_head : value_head / GROUP;
    column = is_value ? first_column + input - 2 * ROWS : input % ROWS;
    exists = input < INPUTS && column < (is_value ? VALUE_WIDTH : KEY_WIDTH);
  }

  FK_FUNCTION T given(const Params& p, int batch) const {
    const auto at = [&](int i) { return p.heads[i].at(batch, 0, head, column); };
    return is_value ? at(2) : is_key ? at(1) : at(0);
  }

  FK_FUNCTION int channel(const Params& p) const {
    if (is_value) return p.first_channels[2] + head * VALUE_WIDTH + column;
    return (is_key ? p.first_channels[1] : p.first_channels[0]) + head * KEY_WIDTH + column;
  }
};

template <class Element>
FK_FUNCTION float of_head(const FourAxes<const Element>& x, int head) {
  return x.data ? to_float(x.at(0, 0, head, 0)) : 0.0f;
}

FK_FUNCTION float softplus(float x) { return x > 20.0f ? x : log_one_plus(expf(x)); }

FK_KERNEL(linear_attention_step, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index(), lane = thread % 32;
  const u32 of_batch = block_index() / STRIPS;
  const int first_column = block_index() % STRIPS * COLUMNS;
  const int head = of_batch % u32(p.head_count), batch = of_batch / u32(p.head_count);
  const auto place = [&](int turn) { return Place(turn * THREADS + thread, head, first_column); };
  release_successor();

  // While earlier kernels run: both states, and the layer's parameters.
  Columns own(thread);
  own.load<STATE_ROWS, STATE_COLUMNS>(p.state, batch, head, first_column);
  Window windows[TURNS];
  FK_UNROLL
  for (int turn = 0; CONVOLVES && turn < TURNS; ++turn)
    if (place(turn).exists) windows[turn].load_past(p.convolution, batch, place(turn).channel(p));
  const float rate = expf(of_head(p.log_rate, head)), gate_bias = of_head(p.gate_bias, head);
  const float skip = of_head(p.skip, head);

  wait_for_predecessors();
  const float gate = to_float(p.gate.at(batch, 0, head, 0));
  const float beta = p.beta.data ? to_float(p.beta.at(batch, 0, head, 0)) : 0.0f;
  FK_UNROLL
  for (int turn = 0; turn < TURNS; ++turn) {
    const Place at = place(turn);
    T input = {};
    if (at.exists)
      input = CONVOLVES ? windows[turn].result(p.convolution, batch, at.channel(p))
                        : at.given(p, batch);
    if (turn * THREADS + thread < INPUTS) shared.inputs[turn * THREADS + thread] = to_float(input);
  }
  for (int row = thread; BY_CHANNEL && row < ROWS; row += THREADS)
    shared.token.decay[row] =
        expf(to_float(p.gate.at(batch, 0, head, smaller(row, KEY_WIDTH - 1))));
  barrier();
  if (thread < 32) {
    float q[RUNS], k[RUNS];
    FK_UNROLL
    for (int i = 0; i < RUNS; ++i)
      q[i] = shared.inputs[32 * i + lane], k[i] = shared.inputs[ROWS + 32 * i + lane];
    stage_heads(shared.token, q, k, p.scale, p.eps, lane);
  } else if (thread < 32 + COLUMNS) {
    shared.token.value[lane] = shared.inputs[2 * ROWS + lane];
  } else if (thread == 64) {
    const float time = softplus(gate + gate_bias);
    if (!BY_CHANNEL) shared.token.decay[0] = expf(p.log_rate.data ? -rate * time : gate);
    shared.token.beta = !p.beta.data ? time : SIGMOID_BETA ? logistic<false>(beta) : beta;
  }
  barrier();

  float outputs[2];
  own.advance(shared.token, outputs);
  if (const int column = own.first + own.part;
      own.part < 2 && first_column + column < VALUE_WIDTH) {
    const float skipped = p.skip.data ? skip * shared.token.value[column] : 0.0f;
    p.output.at(batch, 0, head, first_column + column) =
        from_float<Out>((own.part ? outputs[1] : outputs[0]) + skipped);
  }
  if constexpr (CONVOLVES) {
    const bool is_last = is_last_block(p.counters + of_batch / GROUP, GROUP * STRIPS);
    FK_UNROLL
    for (int turn = 0; turn < TURNS; ++turn) {
      if (const Place at = place(turn); at.exists && (at.is_value || is_last))
        windows[turn].shift(p.convolution, batch, at.channel(p));
    }
  }
  // Last, since counting a block waits for all that it has stored.
  own.store<STATE_ROWS, STATE_COLUMNS>(p.state, batch, head, first_column);
}
