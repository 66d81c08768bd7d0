// Split-K within a cluster, whose blocks have the splits of one tile. Each 16 rows of the tile are
// sent to one warp of one block, which adds them in the order of the splits and finishes them.
// They arrive in the ring's stages, which the block has done with.
#pragma once

struct ClusterSum {
  static constexpr int QUADS = TILE_N / 8;                    // Of a lane, for 16 rows.
  static constexpr int SENT = QUADS + Prologue::SCALES_LAST;  // With one for their squares.
  using Quad = Pack<float, 4>;

  const u32 splits, rank, bands;  // A band is 16 rows.

  FK_FUNCTION explicit ClusterSum(const Problem& p)
      : splits(p.splits), rank(block_index() % splits), bands(ceil_div<u32>(p.rows, 16)) {}

  // The first of the rows that a warp finishes. It may be past the end.
  FK_FUNCTION int row_of(int warp) const { return 16 * (warp * splits + rank); }

  FK_FUNCTION u32 bytes_to_receive() const {
    return (bands + splits - 1 - rank) / splits * splits * (SENT * 32 * sizeof(Quad));
  }

  // The block's other warps also meet the cluster, once.
  FK_FUNCTION void add_up(Accumulators& accumulators, Pair& squares, void* stages, Mailbox& mailbox,
                          u32 warp, int lane) const {
    const auto inbox = [&](u32 owner, u32 split) {
      return static_cast<Quad*>(stages) + (owner * splits + split) * (SENT * 32) + lane;
    };
    cluster_announce(), cluster_await_peers();
    pin(accumulators);
    if (warp < bands) {
      Quad* letter = inbox(warp / splits, rank);
      FK_UNROLL
      for (int i = 0; i < QUADS; ++i) {
        const float* x = accumulators + 4 * i;
        mailbox.send(letter + 32 * i, warp % splits, x[0], x[1], x[2], x[3]);
      }
      if (SENT > QUADS)
        mailbox.send(letter + 32 * QUADS, warp % splits, squares.at[0], squares.at[1], 0.0f);
    }
    if (row_of(warp) >= 16 * bands) return;

    FK_UNROLL
    for (int n = 0; n < 4 * QUADS; ++n) accumulators[n] = 0.0f;
    squares = {};
    mailbox.await_all();
    FK_NO_UNROLL
    for (u32 split = 0; split < splits; ++split) {
      FK_UNROLL
      for (int i = 0; i < QUADS; ++i) {
        const Quad quad = inbox(warp, split)[32 * i];
        FK_UNROLL
        for (int n = 0; n < 4; ++n) accumulators[4 * i + n] += quad[n];
      }
      FK_UNROLL
      for (int n = 0; SENT > QUADS && n < 2; ++n)
        squares.at[n] += inbox(warp, split)[32 * QUADS][n];
    }
  }
};
