// A warp's way out for 16-bit results: boxes of 16 rows go through shared memory to TMA,
// which writes whole lines while the warp goes on.
// Constants: OUTPUT_BOX (columns), OUTPUT_BUFFERS, RAGGED (TMA cannot store y), QUANTISES,
// GATE_PASS with its functions gradient_of_first() and gradient_of_second(), and those of the
// headers.
#pragma once
#include "hopper/gemm/cache_slots.h"
#include "hopper/gemm/staged_inputs.h"
#include "portable/quantised.h"

// If the GEMM QUANTISES its results, each row of a tile is one block of e4m3 numbers.
struct Quantiser {
  BlockScales<float> scales;
  Scaling scaling;
};

// In training an activation's forward pass keeps its GEMM's result, and a gate's its two GEMMs'. In
// a gate's backward pass the accumulators are the gradient of its result: they give the gradients
// of those two, and y is that result once more.
struct GatePair {
  Matrices<T> kept[2], gradients[2];  // The gate's, then the up projection's.
};

struct StagedOutput {
  struct Shared {
    Vector boxes[OUTPUT_BUFFERS][16 * ROW_VECTORS];
  };

  Shared& shared;
  const CacheSlots& slots;
  const int lane;
  int buffer = 0;
  StagedInputs inputs;
  Index cached_row = -1;  // The place in the cache of row lane % 16, in strip lane / 16.

  FK_FUNCTION StagedOutput(Shared& shared, const CacheSlots& slots, int lane)
      : shared(shared), slots(slots), lane(lane), inputs(lane) {}

  // Before the main loop, so that the epilogue waits for no position.
  FK_FUNCTION void locate_slots(const Tile& tile, int row) {
    row += lane / 16 % STRIPS * 64 + lane % 16;
    if (slots.takes(tile.part))
      cached_row = row < tile.end_row ? slots.parts[tile.part].locate(row) : -1;
  }

  // `fragment(i)` gives the values of eight columns. `revise(column)` may change a box once staged.
  template <class Fragments, class Revise>
  FK_FUNCTION void store(const Problem& p, const TensorMap& y, const Tile& tile, int row, int strip,
                         Fragments fragment, Revise revise) {
    FK_UNROLL
    for (int box = 0; box < BOXES; ++box) {
      if (HAS_EPILOGUE) inputs.begin_box(p, tile, row, strip, box);
      u32 words[2 * ROW_VECTORS];
      FK_UNROLL
      for (int i = 0; i < ROW_VECTORS; ++i) {
        const Fragment values = fragment(box * ROW_VECTORS + i);
        words[2 * i] = round_pair<T>(values.at[0], values.at[1]);
        words[2 * i + 1] = round_pair<T>(values.at[2], values.at[3]);
      }
      if (is_leader()) await_stores<OUTPUT_BUFFERS - 1>();
      warp_barrier();
      FK_UNROLL
      for (int i = 0; i < ROW_VECTORS; i += 2) {
        store_fragments(&staged(lane % 16, i + lane / 16), words + 2 * i);
      }
      const int column = tile.column + box * OUTPUT_BOX;
      if constexpr (HAS_EPILOGUE) {
        inputs.load_next(p, tile, row, strip, box);
        warp_barrier();
        inputs.finish_box(p, tile, row, strip, box, [&](int own_row) -> Vector& {
          return staged(own_row, lane % ROW_VECTORS);
        });
      }
      revise(column);
      publish_to_tma();
      warp_barrier();
      if constexpr (RAGGED) {
        store_singly(p, tile, row + 64 * strip, column);
      } else if (slots.takes(tile.part)) {
        store_in_slots(p, tile, strip, column);
      } else if (ROW_GROUPS && row + 64 * strip + 16 > tile.end_row) {
        store_own_rows(p, tile, row + 64 * strip, column);
      } else if (is_leader()) {
        store_box(shared.boxes[buffer], y, {column, row + 64 * strip, 0, tile.inner, tile.outer});
      }
      buffer = (buffer + 1) % OUTPUT_BUFFERS;
    }
  }

  // The backward pass of a gate, on the staged box that starts at this row and column.
  FK_FUNCTION void differentiate(const Problem& p, const GatePair& products, const Tile& tile,
                                 int row, int column) const {
    constexpr int AT_ONCE = 2;  // Vectors. The accumulators leave no registers for more.
    // Past the edges this gives the last row or vector again; those results are not stored.
    const auto kept = [&](int which, int own_row, int own_column) {
      return products.kept[which].at(tile, 0, smaller<int>(row + own_row, p.rows - 1)).data +
             smaller<int>(own_column, p.parts[0].columns - 8);
    };
    prefetch_line(kept(lane / 16, lane % 16, column + OUTPUT_BOX));
    column += lane % ROW_VECTORS * 8;
    warp_barrier();
    FK_NO_UNROLL
    for (int first = 0; first < LANE_VECTORS; first += AT_ONCE) {
      Vector given[AT_ONCE][2];
      FK_UNROLL
      for (int n = 0; n < 2 * AT_ONCE; ++n)
        load_streaming(given[n / 2][n % 2].words, kept(n % 2, row_of(first + n / 2), column));
      FK_UNROLL
      for (int i = 0; i < AT_ONCE; ++i) {
        const int own_row = row_of(first + i);
        Vector &place = staged(own_row, lane % ROW_VECTORS), y, gradients[2];
        const Vector incoming = place;
        FK_UNROLL
        for (int j = 0; j < 8; j += 2) {
          const float gate[] = {given[i][0][j], given[i][0][j + 1]};
          const float up[] = {given[i][1][j], given[i][1][j + 1]};
          const auto pair = [](auto of) { return round_pair<T>(of(0), of(1)); };
          y.words[j / 2] = pair([&](int k) { return activation_of(gate[k], up[k]); });
          gradients[0].words[j / 2] =
              pair([&](int k) { return gradient_of_first(gate[k], up[k], incoming[j + k]); });
          gradients[1].words[j / 2] =
              pair([&](int k) { return gradient_of_second(gate[k], up[k], incoming[j + k]); });
        }
        place = y;
        if (row + own_row >= p.rows || column >= p.parts[0].columns) continue;
        FK_UNROLL
        for (int which = 0; which < 2; ++which)
          store_as(products.gradients[which].at(tile, 0, row + own_row).data + column,
                   gradients[which]);
      }
    }
  }

  FK_FUNCTION void store_quantised(const Problem& p, const Quantiser& to, const TensorMap& y,
                                   const Tile& tile, int row, const Accumulators& accumulators,
                                   const Biases& biases) {
    constexpr int FRAGMENTS = OUTPUT_COLUMNS / 8;
    Pack<T, 2> pairs[2][FRAGMENTS];  // Rounded, as they would have been stored.
    FK_UNROLL
    for (int i = 0; i < FRAGMENTS; ++i) {
      const Fragment values = activated(accumulators, biases, i, lane);
      pairs[0][i] = Pack<T, 2>::of(values.at), pairs[1][i] = Pack<T, 2>::of(values.at + 2);
    }
    if (is_leader()) await_stores<OUTPUT_BUFFERS - 1>();
    warp_barrier();
    FK_UNROLL
    for (int half = 0; half < 2; ++half) {
      float amax = 0.0f;
      FK_UNROLL
      for (int i = 0; i < FRAGMENTS; ++i) amax = amax_of(amax, pairs[half][i]);
      const float scale = to.scaling.scale(team_amax<4>(amax, nullptr)), inverse = 1.0f / scale;
      const int own = lane / 4 + 8 * half;
      if (lane % 4 == 0 && row + own < p.rows)
        *to.scales.at(0, row + own, tile.column / OUTPUT_COLUMNS) = scale;
      FK_UNROLL
      for (int i = 0; i < FRAGMENTS; ++i) {
        u16* bytes = reinterpret_cast<u16*>(&staged(own, i / 2)) + i % 2 * 4 + lane % 4;
        *bytes = round_to_e4m3_pair(pairs[half][i][0] * inverse, pairs[half][i][1] * inverse);
      }
    }
    publish_to_tma();
    warp_barrier();
    if (is_leader()) store_box(shared.boxes[buffer], y, {tile.column / 2, row, 0, 0, 0});
    buffer = (buffer + 1) % OUTPUT_BUFFERS;
  }

 private:
  FK_FUNCTION Vector& staged(int row, int vector) const {
    return shared.boxes[buffer][row * ROW_VECTORS + (vector ^ row * ROW_VECTORS / 8 % ROW_VECTORS)];
  }

  FK_FUNCTION int row_of(int i) const { return row_in_box(lane, i); }

  // Rows that are not aligned. Neighbouring lanes store neighbouring numbers.
  FK_FUNCTION void store_singly(const Problem& p, const Tile& tile, int row, int column) const {
    const auto& part = p.parts[tile.part];
    const int rows = tile.end_row - row, columns = part.columns - column;
    Out* y = part.y.at(tile, 0, row).data + column + lane;
    FK_UNROLL
    for (int own = 0; own < 16; ++own, y += part.y.row_stride) {
      FK_UNROLL
      for (int first = 0; first < OUTPUT_BOX; first += 32) {
        const Out* vector = reinterpret_cast<const Out*>(&staged(own, (first + lane) / 8));
        if (own < rows && first + lane < columns) y[first] = vector[lane % 8];
      }
    }
  }

  FK_FUNCTION void store_in_slots(const Problem& p, const Tile& tile, int strip, int column) const {
    column += lane % ROW_VECTORS * 8;
    T* channel = slots.parts[tile.part].channel(column);
    FK_UNROLL
    for (int i = 0; i < LANE_VECTORS; ++i) {
      const auto half = [&](int shift) {
        const float bits = bits_as_float(u32(cached_row >> shift));
        return Index(float_as_bits(shuffle(bits, 16 * strip + row_of(i)))) << shift;
      };
      const Index place = half(0) | half(32);
      if (place >= 0 && column < p.parts[tile.part].columns)
        store_as(channel + place, staged(row_of(i), lane % ROW_VECTORS));
    }
    if (is_leader()) store_nothing();
  }

  // TMA would write the next group's rows as well.
  FK_FUNCTION void store_own_rows(const Problem& p, const Tile& tile, int row, int column) const {
    column += lane % ROW_VECTORS * 8;
    FK_UNROLL
    for (int i = 0; i < LANE_VECTORS; ++i) {
      if (row + row_of(i) >= tile.end_row || column >= p.parts[0].columns) continue;
      store_as(p.parts[0].y.at(tile, 0, row + row_of(i)).data + column,
               staged(row_of(i), lane % ROW_VECTORS));
    }
    if (is_leader()) store_nothing();
  }
};
