// Split-K within a cluster, whose blocks have the splits of one tile. Each 16 rows of the tile are
// sent to one warp of one block, which adds them in the order of the splits and finishes them.
// They arrive in the ring's stages, which the block has done with.
#pragma once

struct ClusterSum {
  static constexpr int QUADS = TILE_N / 8;  // Of a lane, for 16 rows.
  using Quad = Pack<float, 4>;

  const u32 splits, rank, bands;  // A band is 16 rows.

  FK_FUNCTION explicit ClusterSum(const Problem& p)
      : splits(p.splits), rank(block_index() % splits), bands(ceil_div<u32>(p.rows, 16)) {}

  // The first of the rows that a warp finishes. It may be past the end.
  FK_FUNCTION int row_of(int warp) const { return 16 * (warp * splits + rank); }

  FK_FUNCTION u32 bytes_to_receive() const {
    return (bands + splits - 1 - rank) / splits * splits * (QUADS * 32 * sizeof(Quad));
  }

  // Leaves the sum in the first strip. The block's other warps also meet the cluster, once.
  FK_FUNCTION void add_up(Accumulators (&accumulators)[STRIPS], void* stages, Mailbox& mailbox,
                          int warp, int lane) const {
    const auto inbox = [&](u32 owner, u32 split) {
      return static_cast<Quad*>(stages) + (owner * splits + split) * (QUADS * 32) + lane;
    };
    cluster_announce(), cluster_await_peers();
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      pin(accumulators[strip]);
      const u32 band = 4 * strip + warp;
      if (band >= bands) break;
      FK_UNROLL
      for (int i = 0; i < QUADS; ++i) {
        const float* x = accumulators[strip] + 4 * i;
        mailbox.send(inbox(band / splits, rank) + 32 * i, band % splits, x[0], x[1], x[2], x[3]);
      }
    }
    if (row_of(warp) >= 16 * bands) return;

    FK_UNROLL
    for (int n = 0; n < 4 * QUADS; ++n) accumulators[0][n] = 0.0f;
    mailbox.await_all();
    FK_NO_UNROLL
    for (u32 split = 0; split < splits; ++split) {
      FK_UNROLL
      for (int i = 0; i < QUADS; ++i) {
        const Quad quad = inbox(warp, split)[32 * i];
        FK_UNROLL
        for (int n = 0; n < 4; ++n) accumulators[0][4 * i + n] += quad[n];
      }
    }
  }
};
