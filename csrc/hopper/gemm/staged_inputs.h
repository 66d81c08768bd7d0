// The expression of an epilogue, on a box of 16 rows that is staged in shared memory. There a lane
// has vectors of eight columns, so it reads its inputs in whole sectors.
//
// The accumulators leave registers for one input the size of the tile, the HELD_INPUT, or -1. The
// others are loaded just before they are used, from L2 if they are as large.
// Constants: HAS_EPILOGUE, HELD_INPUT, LONG_EPILOGUE (which is not unrolled), and ON_PAIRS (where
// epilogue_of_pairs() gives the same values with packed instructions).
#pragma once

using Vector = Pack<T, 8>;
constexpr int ROW_VECTORS = OUTPUT_BOX / 8, LANE_VECTORS = 16 * ROW_VECTORS / 32;
constexpr int BOXES = OUTPUT_COLUMNS / OUTPUT_BOX;

// That of a lane's i-th vector.
FK_FUNCTION int row_in_box(int lane, int i) { return (32 * i + lane) / ROW_VECTORS; }

// Past the edges it reads the last row or vector again; those results are not stored.
struct StagedInputs {
  // Where registers allow, all of the held input is loaded while the main loop runs.
  static constexpr bool HOLDS = HELD_INPUT >= 0,
                        EARLY = HOLDS && STRIPS * TILE_N <= (SKINNY ? 128 : 256);
  static constexpr int HELD = HOLDS ? HELD_INPUT : 0;

  const int lane;
  Vector held[STRIPS][BOXES > 0 ? BOXES : 1][LANE_VECTORS];
  InputValues<Inputs, 8> values;

  FK_FUNCTION StagedInputs(int lane) : lane(lane) {}

  // Brings the large inputs as far as L2, a row for each lane.
  template <int SKIPPED, int I = 0>
  FK_FUNCTION void prefetch(const Problem& p, const Tile& tile, int row) const {
    if constexpr (I < Inputs::COUNT) {
      using Kind = typename Nth<I, Inputs>::Kind;
      if constexpr (I != SKIPPED && Kind::ROW_AXES > 0 && Kind::PACKED) {
        const InputMatrix& x = p.epilogue.inputs[I];
        const RowIndex at = row_index(p, tile, row + lane / 16 % STRIPS * 64 + lane % 16);
        const auto* first =
            static_cast<const typename Kind::Type*>(x.data) + at.offset<Kind::ROW_AXES>(x);
        FK_UNROLL
        for (int column = 0; column < OUTPUT_COLUMNS; column += 128 / sizeof(*first))
          prefetch_line(first + smaller<int>(tile.column + column, p.parts[0].columns - 8));
      }
      prefetch<SKIPPED, I + 1>(p, tile, row);
    }
  }

  FK_FUNCTION void load_early(const Problem& p, const Tile& tile, int row) {
    FK_UNROLL
    for (int n = 0; EARLY && n < STRIPS * BOXES; ++n) load_held(p, tile, row, n / BOXES, n % BOXES);
  }

  FK_FUNCTION void begin_box(const Problem& p, const Tile& tile, int row, int strip, int box) {
    if (HOLDS && !EARLY && strip + box == 0) load_held(p, tile, row, strip, box);
    values.load<Loading::for_all_rows>(p.epilogue.inputs, RowIndex{}, column_in(tile, box),
                                       p.parts[0].columns);
  }

  // Once a box is staged, its accumulators' registers can take the next box's input.
  FK_FUNCTION void load_next(const Problem& p, const Tile& tile, int row, int strip, int box) {
    const int next = strip * BOXES + box + 1;
    if (HOLDS && !EARLY && next < STRIPS * BOXES)
      load_held(p, tile, row, next / BOXES, next % BOXES);
  }

  // `staged(row)` is this lane's vector of a row of the box.
  template <class Staged>
  FK_FUNCTION void finish_box(const Problem& p, const Tile& tile, int row, int strip, int box,
                              Staged staged) {
    Vector(&waiting)[LANE_VECTORS] = held[strip][box];
    const auto finish = [&](int i, const Vector& input) {
      const int own_row = row_in_box(lane, i);
      FK_UNROLL
      for (int w = 0; HOLDS && w < 4; ++w) values.words[HELD][w] = input.words[w];
      staged(own_row) =
          finish_vector(p, tile, row + 64 * strip + own_row, column_in(tile, box), staged(own_row));
    };
    if constexpr (LONG_EPILOGUE) {
      FK_NO_UNROLL
      for (int i = 0; i < LANE_VECTORS; ++i) {
        finish(i, waiting[0]);
        FK_UNROLL  // Registers cannot be indexed, so they move up.
        for (int later = 1; HOLDS && later < LANE_VECTORS; ++later)
          waiting[later - 1] = waiting[later];
      }
    } else {
      FK_UNROLL
      for (int i = 0; i < LANE_VECTORS; ++i) finish(i, waiting[i]);
    }
  }

 private:
  static FK_FUNCTION RowIndex row_index(const Problem& p, const Tile& tile, int row) {
    return {tile.outer, tile.inner, smaller<int>(row, p.rows - 1)};
  }

  FK_FUNCTION int column_in(const Tile& tile, int box) const {
    return tile.column + box * OUTPUT_BOX + lane % ROW_VECTORS * 8;
  }

  FK_FUNCTION void load_held(const Problem& p, const Tile& tile, int row, int strip, int box) {
    const InputMatrix& x = p.epilogue.inputs[HELD];
    const int column = smaller<int>(column_in(tile, box), p.parts[0].columns - 8);
    FK_UNROLL
    for (int i = 0; i < LANE_VECTORS; ++i) {
      const RowIndex at = row_index(p, tile, row + 64 * strip + row_in_box(lane, i));
      load_streaming(held[strip][box][i].words,
                     static_cast<const T*>(x.data) + at.offset<1>(x) + column);
    }
  }

  FK_FUNCTION Vector finish_vector(const Problem& p, const Tile& tile, int row, int column,
                                   Vector x) {
    const int columns = p.parts[0].columns;
    values.load<Loading::for_one_row, HELD_INPUT>(p.epilogue.inputs, row_index(p, tile, row),
                                                  column, columns);
    float y[8];
    if constexpr (KEEPS) {
      FK_UNROLL
      for (int i = 0; i < 8; ++i) y[i] = kept(x[i], values, i);
      if (row < tile.end_row && column < columns)
        store_whole(p.epilogue.kept + row * p.epilogue.kept_stride + column, Pack<Kept, 8>::of(y));
    }
    if constexpr (ON_PAIRS) {
      FK_UNROLL
      for (int w = 0; w < 4; ++w) {
        u32 pairs[Inputs::SLOTS];
        FK_UNROLL
        for (int i = 0; i < Inputs::COUNT; ++i) pairs[i] = values.words[i][w];
        x.words[w] = epilogue_of_pairs(x.words[w], pairs);
      }
      return x;
    } else {
      FK_UNROLL
      for (int i = 0; i < 8; ++i) y[i] = finished(x[i], values, i);
      return Vector::of(y);
    }
  }
};
