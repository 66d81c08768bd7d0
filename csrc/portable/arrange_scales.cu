// Copies float32 scales [groups, rows, blocks] to a result whose rows are contiguous, or if PACKED,
// the exponent bytes of each four blocks. If SEGMENTED, the blocks are cut into `lengths`, and each
// of those starts a new word. A thread stores one word.
// Constants: PACKED, SEGMENTED, ALIGNMENT (the length of a block), THREADS.
#include "portable/ue8m0.h"

struct Params {
  GLOBAL const u32* scales;
  Index group_stride, row_stride, block_stride;
  GLOBAL u32* result;
  Index column_stride, groups, rows, blocks, columns;
  GLOBAL const int* lengths;
  Index step, segments;
};

struct Blocks {
  Index first, end;
};

// The blocks from a column's first to its segment's last.
FK_FUNCTION Blocks blocks_of(const Params& p, Index column) {
  if (!SEGMENTED) return {PACKED ? 4 * column : column, p.blocks};
  Blocks found = {0, 0};
  Index start = 0, columns = 0;
  bool aligned = true;
  for (int segment = 0; segment < p.segments; ++segment) {
    const int length = p.lengths[segment * p.step], count = length / ALIGNMENT;
    aligned &= length >= 0 && length % ALIGNMENT == 0;
    if (column >= columns) found = {start + 4 * (column - columns), start + count};
    columns += ceil_div(count, 4), start += count;
  }
  if (aligned && start == p.blocks && columns == p.columns) return found;
  fail("lengths and host_lengths differ");
  return {0, 0};
}

FK_KERNEL(arrange_scales, THREADS, 1) {
  const u32 item = block_index() * THREADS + thread_index(), row = item % u32(p.rows);
  const u32 line = item / u32(p.rows), group = line / u32(p.columns);
  release_successor();
  wait_for_predecessors();
  if (group >= p.groups) return;

  const Blocks blocks = blocks_of(p, line % u32(p.columns));
  GLOBAL const u32* scales = p.scales + group * p.group_stride + row * p.row_stride;
  u32 word = 0;
  bool fits = true;
  FK_UNROLL
  for (int i = 0; i < (PACKED ? 4 : 1); ++i) {
    const u32 bits =
        blocks.first + i < blocks.end ? scales[(blocks.first + i) * p.block_stride] : 0;
    word |= PACKED ? (bits >> 23 & 0xff) << 8 * i : bits, fits &= fits_ue8m0(bits);
  }
  if (PACKED && !fits) fail("a scale is not a power of two");
  p.result[line * p.column_stride + row] = word;
}
