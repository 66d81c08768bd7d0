// Merges the PARTS partial results that latent_attention.cu left. A thread for each element.
// Constants: LATENT_WIDTH, PARTS, THREADS, and those of the header.
#include "portable/attention/partial.h"

struct Params {
  const float *weighted, *levels;
  Heads<T> output;
  Index heads, rows;
};

FK_KERNEL(merge_latents, THREADS, 1) {
  const Index place = block_index() / (LATENT_WIDTH / THREADS), row = place % p.rows;
  const int channel = block_index() % (LATENT_WIDTH / THREADS) * THREADS + thread_index();
  release_successor();
  wait_for_predecessors();
  const Partial all = merge(PARTS, [&](int i) {
    const auto levels = load<2>(p.levels + 2 * (place * PARTS + i));
    return Partial{levels[0], levels[1], p.weighted[(place * PARTS + i) * LATENT_WIDTH + channel]};
  });
  p.output.at(place / p.rows, row % p.heads, row / p.heads).data[channel] =
      from_float<T>(all.quotient());
}
