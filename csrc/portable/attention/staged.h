// Attention's two kinds of GEMM, for any dtype and any strides. A block has a tile of its own
// tokens, 16 for each warp, and meets 32 others at a time. Both GEMMs go through shared memory
// 32 channels at a time, so any width fits.
// Constants: VECTOR, and those of the headers.
#pragma once
#include "portable/attention/fragments.h"
#include "portable/attention/heads.h"
#include "portable/tiles.h"

constexpr int OWN_TOKENS = THREADS / 2, OTHER_TOKENS = STAGED_K;

// What is left of one head from some token on.
struct Tokens {
  GLOBAL const T* data;
  Index token_stride, step;
  int count;

  static FK_FUNCTION Tokens of(const Heads<const T>& x, int batch, int head, int first, int all) {
    return {x.at(batch, head, first).data, x.token_stride, x.step, all - first};
  }
};

struct Shared {
  StagedRow left[OWN_TOKENS], right[OTHER_TOKENS];
};

// scores += own others^T
template <int WIDTH>
FK_FUNCTION void add_scores(float* scores, const Tokens& own, const Tokens& others,
                            SHARED Shared& shared) {
  for (int channel = 0; channel < WIDTH; channel += STAGED_K) {
    const auto from_channel = [&](const Tokens& x) {
      return Remainder<T>{x.data + channel * x.step, x.token_stride, x.step, x.count,
                          WIDTH - channel};
    };
    Loader<OWN_TOKENS, VECTOR, false> left;
    Loader<OTHER_TOKENS, VECTOR, false> right;
    left.fetch(from_channel(own)), right.fetch(from_channel(others));
    barrier();  // Every warp has read the previous tiles.
    left.put(shared.left), right.put(shared.right);
    barrier();
    multiply_staged<OTHER_TOKENS>(scores, shared.left + thread_index() / 32 * 16, shared.right,
                                  thread_index() % 32);
  }
}

// accumulators += weights others
template <int WIDTH>
FK_FUNCTION void add_weighted(float* accumulators, const float* weights, const Tokens& others,
                              SHARED Shared& shared) {
  const int lane = thread_index() % 32;
  SHARED StagedRow* own_rows = shared.left + thread_index() / 32 * 16;
  warp_barrier();  // The warp has read what its rows held.
  FK_UNROLL
  for (int i = 0; i < OTHER_TOKENS / 2; i += 2) {
    store(own_rows[lane / 4 + i % 4 * 4].at + i / 4 * 8 + lane % 4 * 2,
          Pack<T, 2>::of(weights + i));
  }
  FK_UNROLL
  for (int channel = 0; channel < padded_width(WIDTH); channel += 32) {
    Loader<32, VECTOR, true> right;
    right.fetch({others.data + channel * others.step, others.step, others.token_stride,
                 WIDTH - channel, others.count});
    barrier();
    right.put(shared.right);
    barrier();
    multiply_staged<32>(accumulators + channel / 2, own_rows, shared.right, lane);
  }
}
