// A causal convolution along the tokens, with a filter of TAPS for each channel, then SiLU. A
// thread takes VECTOR channels of a RUN of tokens. Constants: T, TAPS, VECTOR, RUN, THREADS.
#include "portable/expression/functions.h"
#include "portable/recurrence/axes.h"

struct Params {
  FourAxes<const T> x;
  FourAxes<T> output;
  GLOBAL const T* weight;
  GLOBAL const T* bias;  // May be null.
  Index batch, tokens, vectors;
};

FK_KERNEL(short_convolution, THREADS, sizeof(T) == 4 ? 3 : 4) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  const Index runs = ceil_div<Index>(p.tokens, RUN), run = item / p.vectors;
  const Index channel = item % p.vectors * VECTOR, first = run % runs * RUN, batch = run / runs;
  release_successor();
  wait_for_predecessors();
  if (batch >= p.batch) return;

  using Vector = Pack<T, VECTOR>;
  Vector taps[TAPS], inputs[RUN + TAPS - 1];
  const Vector bias = p.bias ? load<VECTOR>(p.bias + channel) : Vector{};
  FK_UNROLL
  for (int i = 0; i < TAPS; ++i) taps[i] = load<VECTOR>(p.weight + channel * TAPS + i * VECTOR);
  FK_UNROLL
  for (int i = 0; i < RUN + TAPS - 1; ++i) {
    const Index token = smaller(first + i - (TAPS - 1), p.tokens - 1);
    inputs[i] = token >= 0 ? load<VECTOR>(&p.x.at(batch, token, 0, channel)) : Vector{};
  }
  FK_UNROLL
  for (int i = 0; i < RUN; ++i) {
    float results[VECTOR];
    FK_UNROLL
    for (int c = 0; c < VECTOR; ++c) {
      float sum = bias[c];
      FK_UNROLL
      for (int tap = c * TAPS; tap < (c + 1) * TAPS; ++tap)
        sum += taps[tap / VECTOR][tap % VECTOR] * inputs[i + tap % TAPS][c];
      results[c] = sum * logistic<sizeof(T) == 2>(sum);
    }
    if (first + i < p.tokens)
      store(&p.output.at(batch, first + i, 0, channel), Vector::of(results));
  }
}
