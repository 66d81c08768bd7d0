// The GEMV's reader of a format of narrow weights, for a GEMM that has constants of the same names.
#pragma once
#include "portable/mxfp4.h"
#include "portable/narrow.h"

namespace narrow {
#include "portable/few_rows/layer.h"
#include FK_WEIGHTS

#include "portable/few_rows/ordered_pairs.h"
}  // namespace narrow

FK_FUNCTION Pack<T, 8> eight_numbers(const narrow::Weights& weights, int first) {
  Pack<T, 8> numbers;
  FK_UNROLL
  for (int i = 0; i < 4; ++i) numbers.words[i] = narrow::ordered_pair(weights, first / 2 + i);
  return numbers;
}
