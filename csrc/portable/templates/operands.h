// The tensors of a template. Their axes form two groups, x and y, and the innermost axis of one
// group is counted in vectors.
// Constants: X_RANK, Y_RANK, VECTOR, Inputs, NUMBERS, Result, PACKED_RESULT, expression(), and
// STREAMED_INPUTS, with a bit for each input.
#pragma once
#include "portable/expression/inputs.h"

constexpr int INPUTS = Inputs::COUNT;

// A STREAMED run is read only once, so it need not push anything else out of the nearest cache.
template <int N, bool PACKED, bool STREAMED = false, class Pointer>
FK_FUNCTION void read_run(float* values, Pointer first, Index step = 1) {
  if constexpr (PACKED) {
    Pack<Pointee<Pointer>, N> pack;
    if constexpr (STREAMED && sizeof(pack) == 16) {
      load_streaming(pack.words, first);
    } else {
      pack = load<N>(first);
    }
    FK_UNROLL
    for (int i = 0; i < N; ++i) values[i] = pack[i];
  } else {
    FK_UNROLL
    for (int i = 0; i < N; ++i) values[i] = input_value(first[i * step]);
  }
}

// A thread has so little work that dividing would be much of it, so it multiplies instead.
struct Divisor {
  Index value, multiplier, shift;

  FK_FUNCTION u32 quotient(u32 item) const { return Index(item) * u32(multiplier) >> u32(shift); }
};

template <int RANK>
struct Axes {
  Index count;
  Divisor sizes[RANK];

  FK_FUNCTION Index offset(u32 item, const Index* strides) const {
    Index elements = 0;
    FK_UNROLL
    for (int axis = RANK - 1; axis > 0; --axis) {
      const u32 outer = sizes[axis].quotient(item);
      elements += (item - outer * u32(sizes[axis].value)) * strides[axis];
      item = outer;
    }
    return elements + item * strides[0];
  }
};

template <class T>
struct Operand {
  GLOBAL T* data;
  Index x_strides[X_RANK];
  Index y_strides[Y_RANK];
  Index step;  // Between the elements of a vector.
};

// One vector of each input. C++ has no empty arrays.
struct Values {
  float of[INPUTS ? INPUTS : 1][VECTOR];
};

struct Operands {
  Axes<X_RANK> xs;
  Axes<Y_RANK> ys;
  Operand<const void> inputs[INPUTS ? INPUTS : 1];
  Real numbers[NUMBERS ? NUMBERS : 1];
  Operand<Result> result;
  Index piece_stride;  // Between the partial results of a sum that is split.

  template <class T>
  FK_FUNCTION Index offset(const Operand<T>& operand, u32 x, u32 y) const {
    return xs.offset(x, operand.x_strides) + ys.offset(y, operand.y_strides);
  }

  template <int I = 0>
  FK_FUNCTION void read(Values& values, u32 x, u32 y) const {
    if constexpr (I < INPUTS) {
      using Kind = typename Nth<I, Inputs>::Kind;
      using T = typename Kind::Type;
      GLOBAL const T* first = static_cast<GLOBAL const T*>(inputs[I].data);
      const Index step = Kind::BY_COLUMN ? inputs[I].step : 0;
      constexpr bool STREAMED = (STREAMED_INPUTS >> I) % 2;
      read_run<VECTOR, Kind::PACKED, STREAMED>(values.of[I], first + offset(inputs[I], x, y), step);
      read<I + 1>(values, x, y);
    }
  }

  FK_FUNCTION float evaluate(const Values& values, int element, float product = 0.0f) const {
    float tensors[INPUTS + 1], scalars[NUMBERS + 1];
    FK_UNROLL
    for (int i = 0; i < INPUTS; ++i) tensors[i] = values.of[i][element];
    FK_UNROLL
    for (int i = 0; i < NUMBERS; ++i) scalars[i] = numbers[i].value;
    return expression(tensors, scalars, product);
  }

  template <int N>
  FK_FUNCTION void write(const float* values, u32 x, u32 y, u32 piece = 0) const {
    GLOBAL Result* first = result.data + offset(result, x, y) + piece * piece_stride;
    if constexpr (PACKED_RESULT && N > 1) {
      store_whole(first, Pack<Result, N>::of(values));
    } else {
      FK_UNROLL
      for (int i = 0; i < N; ++i) first[i * result.step] = from_float<Result>(values[i]);
    }
  }

  // Stores the expression of one vector of a GEMM's result.
  FK_FUNCTION void finish(const float* products, u32 x, u32 y, u32 piece = 0) const {
    Values values;
    read(values, x, y);
    float results[VECTOR];
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) results[i] = evaluate(values, i, products[i]);
    write<VECTOR>(results, x, y, piece);
  }
};
