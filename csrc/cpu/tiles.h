// The two GEMM microkernels, on tiles that stay in registers. One operand and the result are
// float32 in scratch memory. The other operand, a weight or a cache, is read where it lies.
#pragma once
#include "elements.h"

// Rows in scratch memory.
struct Panel {
  float* data;
  Index stride;

  Panel(float* data, Index stride) : data(data), stride(stride) {}
  // A cache line more keeps rows whose width is a power of two from sharing cache sets.
  Panel(Worker& worker, Index rows, Index width) : stride(padded(width) + 16) {
    data = worker.scratch(rows * stride);
  }

  float* operator[](Index row) const { return data + row * stride; }
  Panel from(Index row, Index column) const { return {(*this)[row] + column, stride}; }

  void clear(Index rows, Index width) const {
    for (Index row = 0; row < rows; ++row) std::fill_n((*this)[row], padded(width), 0.0f);
  }
};

// Contiguous rows of any dtype.
struct Matrix {
  const void* data;
  Dtype dtype;
  Index stride;

  Matrix(Row first, Index stride) : data(first.data), dtype(first.dtype), stride(stride) {}
  Matrix(Panel panel) : data(panel.data), dtype(Dtype::float32), stride(panel.stride) {}
};

#define FK_UNROLL _Pragma("GCC unroll 16")

// Asks for what follows `at`. The processor's own prefetching stops at the end of each page.
template <class T>
inline const T* streamed(const T* at) {
  __builtin_prefetch(at + 2048 / sizeof(T));
  return at;
}

// y[i][j] = x[i] . w[j], for ROWS rows of x and all `count` rows of w.
template <int ROWS, class T>
__attribute__((noinline)) void dot_tiles(Panel x, const T* w, Index stride, Index count,
                                         Index depth, Panel y) {
  constexpr int COLUMNS = ROWS <= 2 || REGISTERS > 16 ? 4 : 3;
  const Index whole = depth / LANES * LANES;
  // A tile's rows of w lie far apart, so memory is read as a few long streams. With neighbouring
  // rows the processor's prefetching loses track, and two fifths of the speed go.
  const Index apart = ceil_div(count, COLUMNS);
  for (Index first = 0; first < apart; ++first) {
    Index rows[COLUMNS];  // Past the end, the last row is done again.
    FK_UNROLL
    for (int j = 0; j < COLUMNS; ++j) rows[j] = std::min(first + j * apart, count - 1);
    Vec accumulators[ROWS][COLUMNS] = {};
    for (Index k = 0; k < whole; k += LANES) {
      Vec weights[COLUMNS];
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j) weights[j] = load(streamed(w + rows[j] * stride + k));
      FK_UNROLL
      for (int i = 0; i < ROWS; ++i) {
        const Vec values = load(x[i] + k);
        FK_UNROLL
        for (int j = 0; j < COLUMNS; ++j) accumulators[i][j] += values * weights[j];
      }
    }
    FK_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j) y[i][rows[j]] = sum_of(accumulators[i][j]);
    }
  }
  for (Index j = 0; whole < depth && j < count; ++j) {
    const Vec weights = gather(w + j * stride + whole, depth - whole);
    for (int i = 0; i < ROWS; ++i) y[i][j] += sum_of(load(x[i] + whole) * weights);
  }
}

// y = x @ w.T, where w has `count` rows. The rows of x end in zeros.
inline void multiply_transposed(Panel x, Index rows, Matrix w, Index count, Index depth, Panel y) {
  with_type(w.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr decltype(&dot_tiles<1, T>) TILES[] = {dot_tiles<1, T>, dot_tiles<2, T>,
                                                    dot_tiles<3, T>, dot_tiles<4, T>};
    for (Index row = 0; row < rows; row += 4) {
      TILES[std::min<Index>(rows - row, 4) - 1](x.from(row, 0), static_cast<const T*>(w.data),
                                                w.stride, count, depth, y.from(row, 0));
    }
  });
}

constexpr Index ROWS_AHEAD = 8;  // How many rows of a matrix are prefetched.

enum class Sums { fresh, added };

// x @ w, for ROWS rows of x and VECTORS vectors of columns. A lone vector may be cut short.
template <int ROWS, int VECTORS, class T>
__attribute__((noinline)) void outer_tile(Panel x, const T* w, Index stride, Index columns,
                                          Index depth, Panel y, Sums kind) {
  Vec accumulators[ROWS][VECTORS] = {};
  for (Index k = 0; k < depth; ++k, w += stride) {
    Vec weights[VECTORS];
    FK_UNROLL
    for (int j = 0; j < VECTORS; ++j) {
      if (ROWS < 6) __builtin_prefetch(w + ROWS_AHEAD * stride + j * LANES);
      weights[j] = VECTORS == 1 && columns < LANES ? gather(w, columns) : load(w + j * LANES);
    }
    FK_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      FK_UNROLL
      for (int j = 0; j < VECTORS; ++j) accumulators[i][j] += x[i][k] * weights[j];
    }
  }
  FK_UNROLL
  for (int i = 0; i < ROWS; ++i) {
    FK_UNROLL
    for (int j = 0; j < VECTORS; ++j) {
      float* to = y[i] + j * LANES;
      store(kind == Sums::added ? load(to) + accumulators[i][j] : accumulators[i][j], to);
    }
  }
}

template <int VECTORS, class T>
inline void outer_strip(Panel x, Index rows, const T* w, Index stride, Index columns, Index depth,
                        Panel y, Sums kind) {
  Index row = 0;
  for (; row + 6 <= rows; row += 6)
    outer_tile<6, VECTORS>(x.from(row, 0), w, stride, columns, depth, y.from(row, 0), kind);
  for (; row + 3 <= rows; row += 3)
    outer_tile<3, VECTORS>(x.from(row, 0), w, stride, columns, depth, y.from(row, 0), kind);
  for (; row < rows; ++row)
    outer_tile<1, VECTORS>(x.from(row, 0), w, stride, columns, depth, y.from(row, 0), kind);
}

// y = x @ w or y += x @ w, where w has `depth` rows of `count` columns.
inline void multiply(Panel x, Index rows, Matrix w, Index count, Index depth, Panel y, Sums kind) {
  constexpr int VECTORS = REGISTERS / 8;
  with_type(w.dtype, [&](auto type) {
    const auto* data = static_cast<const decltype(type)*>(w.data);
    Index j = 0;
    for (; j + VECTORS * LANES <= count; j += VECTORS * LANES)
      outer_strip<VECTORS>(x, rows, data + j, w.stride, count - j, depth, y.from(0, j), kind);
    for (; j < count; j += LANES)
      outer_strip<1>(x, rows, data + j, w.stride, count - j, depth, y.from(0, j), kind);
  });
}

// Copies rows into scratch memory, with zeros up to a whole vector after each.
inline void widen(Matrix from, Index rows, Index width, Panel to) {
  with_type(from.dtype, [&](auto type) {
    const auto* row = static_cast<const decltype(type)*>(from.data);
    for (Index i = 0; i < rows; ++i, row += from.stride) {
      Index j = 0;
      for (; j + LANES <= width; j += LANES) {
        __builtin_prefetch(row + ROWS_AHEAD * from.stride + j);
        store(load(row + j), to[i] + j);
      }
      if (j < width) store(gather(row + j, width - j), to[i] + j);
    }
  });
}

// Four rows and four columns at a time, so both panels need room for that.
inline void transpose(Panel from, Index rows, Index columns, Panel to) {
  for (Index i = 0; i < rows; i += 4) {
    for (Index j = 0; j < columns; j += 4) {
      Quad in[4];
      FK_UNROLL
      for (int k = 0; k < 4; ++k) std::memcpy(&in[k], from[i + k] + j, sizeof(Quad));
      FK_UNROLL
      for (int k = 0; k < 4; ++k) {
        const Quad out = {in[0][k], in[1][k], in[2][k], in[3][k]};
        std::memcpy(to[j + k] + i, &out, sizeof(Quad));
      }
    }
  }
}
