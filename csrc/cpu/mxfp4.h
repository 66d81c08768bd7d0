// GEMVs with MXFP4 weights, which are dequantised in registers.
//
// A vector of bytes holds two vectors of weights: the even channels in the low nibbles, and the
// odd ones in the high. So the rows that they multiply are put in that order first.
#pragma once
#include "tiles.h"

constexpr Index MXFP4_BLOCK = 32;

// The scale for each byte: 2^(byte - 127), but 255 is NaN.
constexpr struct Ue8m0Table {
  float values[256] = {0x1p-127f};

  constexpr Ue8m0Table() {
    for (int byte = 1; byte < 255; ++byte) values[byte] = 2 * values[byte - 1];
    values[255] = __builtin_nanf("");
  }
} UE8M0;

// Contiguous rows of blocks, and of their scales.
struct Mxfp4Matrix {
  const std::uint8_t *blocks, *scales;
  Index block_stride, scale_stride;  // From one row to the next.
};

inline void order_as_nibbles(float* row, Index depth) {
  for (Index first = 0; first < depth; first += 2 * LANES) {
    float pairs[2 * LANES];
    std::copy_n(row + first, 2 * LANES, pairs);
    for (int i = 0; i < LANES; ++i) {
      row[first + i] = pairs[2 * i];
      row[first + LANES + i] = pairs[2 * i + 1];
    }
  }
}

// y[i][j] = x[i] . w[j], for ROWS rows of x and all `count` rows of w, in dot_tiles' order.
template <int ROWS>
__attribute__((noinline)) void mxfp4_tiles(Panel x, Mxfp4Matrix w, Index count, Index depth,
                                           Panel y) {
  constexpr int COLUMNS = ROWS == 1 || REGISTERS > 16 ? 4 : 2;
  const Index apart = ceil_div(count, COLUMNS);
  for (Index first = 0; first < apart; ++first) {
    Vec accumulators[ROWS][COLUMNS] = {};
    for (Index k = 0; k < depth; k += 2 * LANES) {
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j) {
        const Index row = std::min(first + j * apart, count - 1);
        const Bits bytes = load_bytes(streamed(w.blocks + row * w.block_stride + (k >> 1)));
        const Vec scale =
            splat(UE8M0.values[w.scales[row * w.scale_stride + std::size_t(k) / MXFP4_BLOCK]]);
        const Vec even = from_float4(bytes, scale), odd = from_float4(bytes >> 4, scale);
        FK_UNROLL
        for (int i = 0; i < ROWS; ++i)
          accumulators[i][j] =
              accumulators[i][j] + load(x[i] + k) * even + load(x[i] + k + LANES) * odd;
      }
    }
    FK_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j)
        y[i][std::min(first + j * apart, count - 1)] = sum_of(accumulators[i][j]);
    }
  }
}

// y = x @ w.T, where w has `count` rows.
inline void multiply_mxfp4(Panel x, Index rows, Mxfp4Matrix w, Index count, Index depth, Panel y) {
  Index row = 0;
  for (; row + 4 <= rows; row += 4) mxfp4_tiles<4>(x.from(row, 0), w, count, depth, y.from(row, 0));
  for (; row < rows; ++row) mxfp4_tiles<1>(x.from(row, 0), w, count, depth, y.from(row, 0));
}
