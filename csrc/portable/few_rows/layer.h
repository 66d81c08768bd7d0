// Constants: W, Bias, Scale, Zero, SCALE_ROWS (that share their scales).
#pragma once

struct WeightRow {
  GLOBAL const W* weights;
  GLOBAL const Scale* scales;
  GLOBAL const Zero* zeros;
};

// A weight matrix, with its bias, its scales and its zeros if it has them.
struct Layer {
  GLOBAL const W* weight;
  Index row_stride;
  GLOBAL const Bias* bias;
  Index bias_stride;
  GLOBAL const Scale* scales;
  GLOBAL const Zero* zeros;
  Index scale_stride;  // And that of the zeros.

  FK_FUNCTION WeightRow row(Index i) const {
    const Index block = u32(i) / SCALE_ROWS * scale_stride;
    return {weight + i * row_stride, scales + block, zeros + block};
  }
  FK_FUNCTION Bias load_bias(Index i) const { return bias ? bias[i * bias_stride] : Bias{}; }
};
