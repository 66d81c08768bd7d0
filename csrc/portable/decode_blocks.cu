// Writes out a matrix of narrow numbers with the summed axis contiguous: as e4m3, which is how
// tensor cores take them, or SCALED as floats. Rows are padded with zeros. A thread makes VECTOR
// numbers.
//
// The source is read in WORDS if its rows are aligned, and otherwise a byte at a time. If GROUPED,
// it has each group's matrix after the previous one's.
// Constants: Format, PACKS_ROWS (a byte has two rows, not two columns), WORDS, ACROSS (threads go
// down the rows first), GROUPED, SCALED, Scale, SCALE_ROWS, SCALE_K, Out, VECTOR, THREADS.
#include "portable/gemm/block_scales.h"
#include "portable/gemm/lengths.h"
#include "portable/narrow.h"

constexpr int BITS = NUMBER_BITS<Format>, PER_WORD = 32 / BITS;
using Stored = Choose<WORDS, int, u8>::Type;

struct Params {
  GLOBAL const Stored* source;
  Index outer_stride, row_stride, step;
  BlockScales<const Scale> scales;
  Lengths lengths;
  GLOBAL Out* y;  // Pairs, unless SCALED.
  Index batches, rows, depth, vectors;
};

template <class Word>
FK_FUNCTION void read(float* values, GLOBAL const Word* matrix, const Params& p, Index row,
                      Index k) {
  if constexpr (WORDS) {
    const Span group = GROUPED ? p.lengths.span_of(k) : Span{0, 1, 0};
    const Index at = GROUPED
                         ? (p.rows * group.start + row * group.length + k - group.start) / PER_WORD
                         : row * p.row_stride + k / PER_WORD;
    Pack<Word, VECTOR / PER_WORD> pack = {};
    if (group.length) pack = load<VECTOR / PER_WORD>(matrix + at);
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i)
      values[i] = narrow_value<Format>(pack.words[i / PER_WORD], i % PER_WORD);
  } else {
    constexpr int ROWS = BITS == 4 && PACKS_ROWS ? 2 : 1, COLUMNS = 8 / BITS / ROWS;
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      const u32 byte =
          matrix[row / ROWS * p.row_stride + smaller(k + i, p.depth - 1) / COLUMNS * p.step];
      values[i] =
          k + i < p.depth ? narrow_value<Format>(byte >> (row % ROWS + i % COLUMNS) * 4, 0) : 0.0f;
    }
  }
}

FK_KERNEL(decode_blocks, THREADS, 1) {
  const Index item = Index(block_index()) * THREADS + thread_index();
  const Index batch = item / (p.rows * p.vectors);
  const u32 within = item - batch * p.rows * p.vectors;
  const u32 row = ACROSS ? within % u32(p.rows) : within / u32(p.vectors);
  const u32 vector = ACROSS ? within / u32(p.rows) : within % u32(p.vectors), k = vector * VECTOR;
  release_successor();
  wait_for_predecessors();
  if (batch >= p.batches) return;

  float values[VECTOR];
  read(values, p.source + batch * p.outer_stride, p, row, k);
  Pack<Out, SCALED ? VECTOR : VECTOR / 2> y = {};
  if constexpr (SCALED) {
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      const u32 block = smaller<u32>(k + (SCALE_K < VECTOR ? i : 0), p.depth - 1) / SCALE_K;
      values[i] *= to_float(*p.scales.at(batch, row / SCALE_ROWS, block));
    }
    y = y.of(values);
  } else {
    FK_UNROLL
    for (int i = 0; i < VECTOR; i += 2)
      y.words[i / 4] |= u32(round_to_e4m3_pair(values[i], values[i + 1])) << i % 4 * 8;
  }
  store(p.y + ((batch * p.rows + row) * p.vectors + vector) * (sizeof(y) / sizeof(Out)), y);
}
