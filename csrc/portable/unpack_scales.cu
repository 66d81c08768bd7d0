// Float32 scales from their exponents, which lie four to a word along the sum. A thread makes one.
// Constants: GROUPED, THREADS.
#include "portable/gemm/block_scales.h"
#include "portable/gemm/lengths.h"
#include "portable/ue8m0.h"

struct Params {
  BlockScales<const int> words;
  BlockScales<float> scales;
  Index batches, rows, blocks, word_count;
  Lengths lengths;
};

FK_KERNEL(unpack_scales, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  const Index row = item % p.rows, block = item / p.rows % p.blocks,
              batch = item / p.rows / p.blocks;
  release_successor();
  wait_for_predecessors();
  if (batch >= p.batches) return;

  const Span group = GROUPED ? p.lengths.span_of(128 * block) : Span{0, 1, 0};
  const Index within = block - group.start / 128, word = group.first_word + within / 4;
  if (group.length && word >= p.word_count)
    fail("the groups have more words of scales than there are");
  const u32 bits = group.length && word < p.word_count ? *p.words.at(batch, row, word) : 0;
  *p.scales.at(batch, row, block) = ue8m0_value(bits >> within % 4 * 8 & 0xff);
}
