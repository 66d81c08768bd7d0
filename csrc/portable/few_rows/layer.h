// Constants: W, Bias, Scale, Zero, SCALE_ROWS (that share their scales), TILE_ROWS (whose vectors
// take turns, four at a time).
#pragma once

// What quantised scales need.
struct OuterScales {
  GLOBAL const float *scales, *codes, *offset;
};

struct WeightRow {
  GLOBAL const W* weights;
  GLOBAL const Scale* scales;
  GLOBAL const Zero* zeros;
  Index first_block, scale_step;
  OuterScales outer;
};

// A weight matrix, with its bias, its scales and its zeros if it has them.
struct Layer {
  GLOBAL const W* weight;
  Index row_stride;
  GLOBAL const Bias* bias;
  Index bias_stride;
  GLOBAL const Scale* scales;
  GLOBAL const Zero* zeros;
  Index scale_stride, scale_step;  // And those of the zeros. Only tiles have a step.
  OuterScales outer;

  FK_FUNCTION WeightRow row(Index i) const {
    const Index block = u32(i) / SCALE_ROWS * scale_stride;
    const Index start =
        TILE_ROWS > 1 ? u32(i) / TILE_ROWS * row_stride + u32(i) % TILE_ROWS * 16 : i * row_stride;
    return {weight + start, scales + block, zeros + block, block, scale_step, outer};
  }
  FK_FUNCTION Bias load_bias(Index i) const { return bias ? bias[i * bias_stride] : Bias{}; }
};
