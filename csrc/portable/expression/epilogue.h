// The tensors of a GEMM's epilogue, y = epilogue_of(activation_of(accumulators), inputs).
// If it KEEPS a value on the way, kept_of() of the same is stored too.
// Constants: Inputs, KEEPS, Kept, and those three functions.
#pragma once
#include "portable/expression/inputs.h"

// Rows may come in sequences, as the tokens of a batch do. From one to the next, the address moves
// by `sequence_stride` more than the rows' own stride gives.
struct InputMatrix {
  GLOBAL const void* data;
  Index outer_stride, inner_stride, sequence_rows, sequence_stride, row_stride, step;
};

// A row of the matrix at these batch indices.
struct RowIndex {
  int outer, inner, row;

  template <int AXES>
  FK_FUNCTION Index offset(const InputMatrix& x) const {
    const Index within = outer * x.outer_stride + inner * x.inner_stride + row * x.row_stride;
    return AXES == 2 ? within + u32(row) / u32(x.sequence_rows) * x.sequence_stride : within;
  }
};

struct EpilogueTensors {
  InputMatrix inputs[Inputs::SLOTS];
  GLOBAL Kept* kept;
  Index kept_stride;
};

template <int N>
FK_FUNCTION float finished(float x, const InputValues<Inputs, N>& inputs, int column) {
  return inputs.apply([](float y, const float* in) { return epilogue_of(y, in); }, x, column);
}

template <int N>
FK_FUNCTION float kept(float x, const InputValues<Inputs, N>& inputs, int column) {
  return inputs.apply([](float y, const float* in) { return kept_of(y, in); }, x, column);
}
