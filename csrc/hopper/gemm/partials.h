// Split-K within one launch. Each warp stores its accumulators, and of the warps that have the same
// part of a tile the last to do so adds them all, in the order of the splits. It alone goes on to
// the epilogue. No warp waits for another.
#pragma once

struct Partials {
  static constexpr int WARPS = PING_PONG ? 4 : CONSUMER_WARPS;  // That share a tile.
  static constexpr int QUADS = STRIPS * TILE_N / 8;             // Of a lane.
  static constexpr int STORED = QUADS + Prologue::SCALES_LAST;  // With one for the rows' squares.
  static constexpr int AT_ONCE = QUADS > 16 ? 8 : QUADS;        // As registers allow.
  using Quad = Pack<float, 4>;

  Quad* quads;    // [tile, warp, split, quad, lane]
  u32* counters;  // [tile, warp]

  // Returns whether the accumulators now hold the whole sum.
  FK_FUNCTION bool gather(const Problem& p, const Tile& tile, int warp, int lane,
                          Accumulators (&accumulators)[STRIPS], Pair (&squares)[STRIPS]) const {
    const auto quad = [&](int i) { return accumulators[i / (TILE_N / 8)] + i % (TILE_N / 8) * 4; };
    const u32 owner = tile.number * WARPS + warp % WARPS, splits = p.splits;
    Quad* of_split = quads + Index(owner) * splits * (STORED * 32) + lane;
    FK_UNROLL
    for (int i = 0; i < QUADS; ++i)
      store_whole(reinterpret_cast<float*>(of_split + (tile.split * STORED + i) * 32),
                  Quad::of(quad(i)));
    if constexpr (STORED > QUADS) {
      const Pair &first = squares[0], &last = squares[STRIPS - 1];
      of_split[(tile.split * STORED + QUADS) * 32] =
          Quad::of(Fragment{first.at[0], first.at[1], last.at[0], last.at[1]}.at);
    }
    if (!is_last_warp(counters + owner, splits)) return false;

    FK_UNROLL
    for (int n = 0; n < 4 * QUADS; ++n) quad(n / 4)[n % 4] = 0.0f;
    squares[0] = squares[STRIPS - 1] = {};
    FK_NO_UNROLL
    for (u32 split = 0; split < splits; ++split, of_split += STORED * 32) {
      Quad of_rows = {};
      if (STORED > QUADS) load_streaming(of_rows.words, of_split + QUADS * 32);
      FK_UNROLL
      for (int first = 0; first < QUADS; first += AT_ONCE) {
        Quad loaded[AT_ONCE];
        FK_UNROLL
        for (int i = 0; i < AT_ONCE; ++i)
          load_streaming(loaded[i].words, of_split + (first + i) * 32);
        FK_UNROLL
        for (int n = 0; n < 4 * AT_ONCE; ++n) quad(first + n / 4)[n % 4] += loaded[n / 4][n % 4];
      }
      FK_UNROLL
      for (int n = 0; n < 2 * STRIPS; ++n) squares[n / 2].at[n % 2] += of_rows[n];
    }
    return true;
  }
};
