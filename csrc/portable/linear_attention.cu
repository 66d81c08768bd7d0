// Linear attention, a token at a time. The block stages TOKENS tokens, a warp for each, and then
// walks through them. Constants: T, Decay, Beta, State, Out, GROUP (the heads that share a key),
// TOKENS, and those of the headers.
#include "portable/recurrence/columns.h"
#include "portable/recurrence/sequences.h"

struct Params {
  FourAxes<const T> query, key, value;
  FourAxes<const Decay> log_decay;
  FourAxes<const Beta> beta;
  FourAxes<const State> first_state;  // Null for zeros.
  FourAxes<Out> output;
  FourAxes<float> last_state;
  Sequences sequences;
  Index heads;
  Real scale, eps;
};

struct Shared {
  Token tokens[TOKENS];
};

// The block's part of the problem.
struct Work {
  const Params& p;
  int first_column, head, sequence;
  Span span;

  FK_FUNCTION Work(const Params& p, u32 block) : p(p) {
    first_column = block % STRIPS * COLUMNS, block /= STRIPS;
    head = block % u32(p.heads), sequence = block / u32(p.heads);
    span = p.sequences.span(sequence);
  }

  // A whole warp calls this.
  FK_FUNCTION void stage(SHARED Token& to, Index token, int lane) const {
    const int batch = span.batch;
    float q[RUNS], k[RUNS];
    FK_UNROLL
    for (int i = 0; i < RUNS; ++i) {
      const int row = 32 * i + lane, nearest = smaller(row, KEY_WIDTH - 1);
      q[i] = row < KEY_WIDTH ? to_float(p.query.at(batch, token, head / GROUP, nearest)) : 0.0f;
      k[i] = row < KEY_WIDTH ? to_float(p.key.at(batch, token, head / GROUP, nearest)) : 0.0f;
      if (BY_CHANNEL) to.decay[row] = expf(to_float(p.log_decay.at(batch, token, head, nearest)));
    }
    stage_heads(to, q, k, p.scale, p.eps, lane);
    const int column = smaller(first_column + lane, VALUE_WIDTH - 1);
    if (lane < COLUMNS) to.value[lane] = to_float(p.value.at(batch, token, head, column));
    if (lane) return;
    if (!BY_CHANNEL) to.decay[0] = expf(to_float(p.log_decay.at(batch, token, head, 0)));
    to.beta = to_float(p.beta.at(batch, token, head, 0));
  }
};

FK_KERNEL(linear_attention, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int thread = thread_index();
  release_successor();
  wait_for_predecessors();
  const Work work(p, block_index());
  Columns own(thread);
  if (p.first_state.data) own.load(p.first_state, work.sequence, work.head, work.first_column);

  const int own_column = work.first_column + own.first + own.part;
  for (Index first = work.span.start; first < work.span.end; first += TOKENS) {
    const int count = smaller<Index>(TOKENS, work.span.end - first);
    barrier();  // The tokens before these have been used.
    FK_UNROLL
    for (int turn = 0; turn < TOKENS; turn += THREADS / 32) {
      const int i = turn + thread / 32;
      work.stage(shared.tokens[i], first + smaller(i, count - 1), thread % 32);
    }
    barrier();
    for (int i = 0; i < count; ++i) {
      float outputs[2];
      own.advance(shared.tokens[i], outputs);
      if (own.part < 2 && own_column < VALUE_WIDTH) {
        p.output.at(work.span.batch, first + i, work.head, own_column) =
            from_float<Out>(own.part ? outputs[1] : outputs[0]);
      }
    }
  }

  own.store(p.last_state, work.sequence, work.head, work.first_column);
}
