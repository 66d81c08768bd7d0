// A layer's weight in any of its formats, and its bias.
#pragma once
#include "integers.h"
#include "mxfp4.h"
#include "rows.h"

// [N, K]. Plain numbers are contiguous along one of the two, and narrow ones along K.
struct Weight {
  // As lowering/kernels/cpu/weights.py numbers them.
  enum Format : Index { plain, mxfp4, bytes, nibbles } format;
  Row first;  // Its step is along K.
  Index output_stride;
  Row bias;
  Quantisation quantisation;

  Index arranged_width(Index depth) const {
    if (format == bytes) return Stripes<8>::arranged_width(depth);
    return format == nibbles ? Stripes<4>::arranged_width(depth) : depth;
  }

  // Puts a row of x in the order that `apply` reads it in.
  void arrange(float* row, Index depth) const {
    if (format == mxfp4) order_as_nibbles(row, depth);
    if (format == bytes) Stripes<8>::arrange(row, depth, quantisation);
    if (format == nibbles) Stripes<4>::arrange(row, depth, quantisation);
  }

  // y = x @ weight.T + bias, for `count` outputs from `output` on. `spare` has room for as many.
  void apply(Panel x, Index tokens, Index depth, Index output, Index count, Panel y,
             float* spare) const {
    const Row corner = first.moved(output * output_stride);
    const Index row_bytes = output_stride * size_of(first.dtype);
    const IntegerRows integers = {first.data, row_bytes, output, count, depth, quantisation};
    if (format == plain) {
      multiply_plain(x, tokens, corner, count, depth, y);
    } else if (format == mxfp4) {
      const auto bytes_of = [](Row row) { return reinterpret_cast<const std::uint8_t*>(row.data); };
      const Grid& scales = quantisation.scales;
      const Mxfp4Matrix matrix = {bytes_of(corner), bytes_of(scales.row(output)), row_bytes,
                                  scales.row_stride};
      multiply_mxfp4(x, tokens, matrix, count, depth, y);
    } else if (format == bytes) {
      multiply_integers<8>(x, tokens, integers, y);
    } else {
      multiply_integers<4>(x, tokens, integers, y);
    }
    for (Index i = 0; i < tokens; ++i) {
      std::fill(y[i] + count, y[i] + padded(count), 0.0f);
      if (bias) add_row(bias.from(output), count, spare, y[i]);
    }
  }

  void multiply_plain(Panel x, Index tokens, Row corner, Index count, Index depth, Panel y) const {
    if (first.step == 1)
      return multiply_transposed(x, tokens, {corner, output_stride}, count, depth, y);
    // With few tokens memory is the limit, and it is read best a few rows at a time.
    const Index rows = tokens <= 4 ? ROWS_AHEAD : 64;
    for (Index k = 0; k < depth; k += rows) {
      multiply(x.from(0, k), tokens, {corner.from(k), first.step}, count, std::min(rows, depth - k),
               y, k ? Sums::added : Sums::fresh);
    }
  }
};
