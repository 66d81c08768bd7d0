// low = x down^T for few rows, and for the adapters of PARTS layers that read the same rows. An RMS
// norm is applied on the way. A block takes one row of a `down` and TOKENS rows of x, since a
// launch that the layers wait for must be short. Constants: T, Low, DEPTH, PARTS, TOKENS, THREADS,
// NORM, NormAffine.
#include "portable/team.h"

constexpr int VECTOR = 16 / sizeof(T), AT_ONCE = TOKENS > 1 ? 2 : 4;

struct Part {
  GLOBAL const Low* down;
  GLOBAL Low* low;
  Index down_stride, rank, first_block;
};

struct Params {
  GLOBAL const T* x;
  Index row_stride, tokens;
  NormAffine affine;
  Part parts[PARTS];
};

struct Shared {
  float sums[TOKENS][THREADS / 32], squares[TOKENS][THREADS / 32];
};

FK_KERNEL(project_down, THREADS, 1) {
  FK_SHARED(Shared, shared);
  int index = 0;
  FK_UNROLL
  for (int later = 1; later < PARTS; ++later) index += block_index() >= p.parts[later].first_block;
  Picked<Part> part = pick(p.parts, index);
  const Index channel = block_index() - part.first_block, first_token = block_group() * TOKENS;
  GLOBAL const Low* down = part.down + channel * part.down_stride;
  release_successor();
  if (thread_index() == 0) prefetch(down, DEPTH * sizeof(Low));
  wait_for_predecessors();

  float sums[TOKENS] = {}, squares[TOKENS] = {};
  FK_NO_UNROLL
  for (int first = thread_index() * VECTOR; first < DEPTH; first += AT_ONCE * THREADS * VECTOR) {
    Pack<Low, VECTOR> weights[AT_ONCE] = {};
    Pack<T, VECTOR> rows[AT_ONCE][TOKENS] = {};
    NormAffine::Loaded<VECTOR> norms[AT_ONCE] = {};
    FK_UNROLL
    for (int n = 0; n < AT_ONCE; ++n) {
      const int k = first + n * THREADS * VECTOR;
      if (k >= DEPTH) continue;
      weights[n] = load<VECTOR>(down + k), norms[n] = p.affine.load<VECTOR>(k);
      FK_UNROLL
      for (int token = 0; token < TOKENS; ++token)
        rows[n][token] =
            load<VECTOR>(p.x + smaller(first_token + token, p.tokens - 1) * p.row_stride + k);
    }
    FK_UNROLL
    for (int i = 0; i < AT_ONCE * TOKENS * VECTOR; ++i) {
      const int n = i / (TOKENS * VECTOR), token = i / VECTOR % TOKENS;
      const float x = rows[n][token][i % VECTOR];
      sums[token] += p.affine.weigh(x, norms[n], i % VECTOR) * weights[n][i % VECTOR];
      squares[token] += x * x;
    }
  }
  FK_UNROLL
  for (int token = 0; token < TOKENS; ++token) {
    float sum = team_sum<THREADS>(sums[token], shared.sums[token]);
    if constexpr (NORM == Norm::rms) {
      const float total = team_sum<THREADS>(squares[token], shared.squares[token]);
      sum *= inverse_root(total * (1.0f / DEPTH) + p.affine.eps);
    }
    if (thread_index() == 0 && first_token + token < p.tokens)
      part.low[(first_token + token) * part.rank + channel] = from_float<Low>(sum);
  }
}
