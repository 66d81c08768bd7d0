// The tensors that an epilogue's expression reads, in a thread's registers.
#pragma once

template <int I, class List>
struct Nth;
template <int I, class First, class... Others>
struct Nth<I, InputList<First, Others...>> {
  using Kind = typename Nth<I - 1, InputList<Others...>>::Kind;
};
template <class First, class... Others>
struct Nth<0, InputList<First, Others...>> {
  using Kind = First;
};

// An input may also be a mask, or hold integers.
template <class Element>
FK_FUNCTION float input_value(Element x) {
  if constexpr (sizeof(Element) == 2) {
    return to_float(x);
  } else {
    return float(x);
  }
}

enum class Loading { all, for_all_rows, for_one_row };

// N neighbouring columns of each input. 16-bit numbers are converted only when they are used,
// so that nothing waits for their loads before then.
template <class List, int N>
struct InputValues {
  u32 words[List::SLOTS][N];

  // `row.offset<AXES>(tensor)` is where the row starts. Past the edge this reads the last columns.
  template <Loading WHICH = Loading::all, int SKIPPED = -1, int I = 0, class Tensor, class RowAt>
  FK_FUNCTION void load(const Tensor* tensors, const RowAt& row, int column, int columns) {
    if constexpr (I < List::COUNT) {
      using Kind = typename Nth<I, List>::Kind;
      constexpr Loading OWN = Kind::ROW_AXES ? Loading::for_one_row : Loading::for_all_rows;
      if constexpr (I != SKIPPED && (WHICH == Loading::all || WHICH == OWN))
        load_one<Kind>(words[I], tensors[I], row, column, columns);
      load<WHICH, SKIPPED, I + 1>(tensors, row, column, columns);
    }
  }

  // `function(x, inputs)`, with the inputs of one of the columns.
  template <class Function>
  FK_FUNCTION float apply(Function function, float x, int column) const {
    float values[List::SLOTS];
    get(values, column);
    return function(x, values);
  }

 private:
  template <class Kind, class Tensor, class RowAt>
  static FK_FUNCTION void load_one(u32* to, const Tensor& x, const RowAt& row, int column,
                                   int columns) {
    using Element = typename Kind::Type;
    GLOBAL const Element* first = static_cast<GLOBAL const Element*>(x.data);
    if constexpr (Kind::ROW_AXES > 0) first += row.template offset<Kind::ROW_AXES>(x);
    if constexpr (Kind::PACKED && sizeof(Element) == 1 && N % 4 == 0) {
      const auto pack =
          ::load<N / 4>(reinterpret_cast<GLOBAL const u32*>(first + smaller(column, columns - N)));
      FK_UNROLL
      for (int i = 0; i < N / 4; ++i) to[i] = pack.words[i];
    } else if constexpr (Kind::PACKED && sizeof(Element) > 1) {
      const Pack<Element, N> pack = ::load<N>(first + smaller(column, columns - N));
      FK_UNROLL
      for (int i = 0; i < int(sizeof(pack)) / 4; ++i) to[i] = pack.words[i];
    } else {
      FK_UNROLL
      for (int i = 0; i < N; ++i) {
        const Index offset = Kind::BY_COLUMN ? smaller(column + i, columns - 1) * x.step : 0;
        const Element element = first[offset];
        if constexpr (sizeof(Element) == 2) {
          to[i] = u16(element);
        } else {
          to[i] = float_as_bits(input_value(element));
        }
      }
    }
  }

  template <int I = 0>
  FK_FUNCTION void get(float* values, int column) const {
    if constexpr (I < List::COUNT) {
      using Kind = typename Nth<I, List>::Kind;
      if constexpr (Kind::PACKED && sizeof(typename Kind::Type) == 2) {
        const Pack<typename Kind::Type, 2> pair = {{words[I][column / 2]}};
        values[I] = pair[column % 2];
      } else if constexpr (Kind::PACKED && sizeof(typename Kind::Type) == 1 && N % 4 == 0) {
        values[I] = words[I][column / 4] >> column % 4 * 8 & 0xff ? 1.0f : 0.0f;
      } else if constexpr (sizeof(typename Kind::Type) == 2) {
        values[I] = to_float(typename Kind::Type(u16(words[I][column])));
      } else {
        values[I] = bits_as_float(words[I][column]);
      }
      get<I + 1>(values, column);
    }
  }
};
