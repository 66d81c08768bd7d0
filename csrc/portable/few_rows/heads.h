// The epilogue of the query, key and value projections, which run as SEGMENTS of one launch.
// Each head of a segment gets its bias, then perhaps an RMS norm, perhaps a rotation, and is
// stored either in a tensor or in a slot of a cache.
//
// A normalised head is spread over the CLUSTER blocks of one cluster.
// Constants: SEGMENTS, HEAD_WIDTH, HEAD_NORM, HeadAffine, CLUSTER, ROTATED, ADJACENT_IN,
// ADJACENT_OUT, FULL_TABLES, Table, Position.
#pragma once
#include "portable/adapters.h"

constexpr int PAIRS_PER_HEAD = HEAD_WIDTH / 2;
static_assert(!HEAD_NORM || (PAIRS_PER_HEAD == CLUSTER * PAIRS && CLUSTER <= PAIRS));

// Tokens have two axes, such as batch and step, since each operand may broadcast over either.
template <class Element>
struct PerHead {
  GLOBAL Element* data;
  Index outer_stride, inner_stride, head_stride, step;
};

struct HeadSegment {
  Layer layer;
  Adapters adapters;
  Index first_block, heads, rows_per_head;
  Index normalised, rotated, cached;
  HeadAffine affine;
  // These are read even where they are not used, so they always point to something.
  PerHead<const Table> cos, sin;
  PerHead<const Position> positions;
  Index slots, slot_stride, wrap;
  PerHead<T> y;
};

struct Epilogue {
  struct Params {
    Index inner_tokens;
    HeadSegment segments[SEGMENTS];
  };

  struct Shared {
    float squares[TOKENS][CLUSTER];
    Mailbox mailbox;
  };

  Picked<HeadSegment> segment;
  const int first_pair, pair, token, outer, inner;
  const bool stores;
  Bias bias[2] = {};
  HeadAffine::Loaded<1> norm[2] = {};
  Table cos[2] = {}, sin[2] = {};
  Position position = 0;
  Index position_at, cos_at[2], sin_at[2], y_at[2];

  FK_FUNCTION Epilogue(const Params& p, int block, int pair, int token, bool finishes, Index)
      : segment(pick(p.segments, segment_of(p, block))),
        first_pair((block - int(segment.first_block)) * PAIRS),
        pair(pair),
        token(token),
        outer(token / int(p.inner_tokens)),
        inner(token % int(p.inner_tokens)),
        stores(finishes && head(pair) < segment.heads) {}

  FK_FUNCTION WeightRow weight_row(int of_pair, int member, int = 1) const {
    return segment.layer.row(output(of_pair, member));
  }

  FK_FUNCTION void prepare(SHARED Shared& shared, int tokens) {
    if (CLUSTER > 1 && segment.normalised) {
      if (thread_index() == 0) shared.mailbox.open(tokens * sizeof(shared.squares[0]));
      cluster_announce();
      cluster_await_peers();
    }
    position_at = offset(segment.positions, 0);
    FK_UNROLL
    for (int member = 0; member < 2; ++member) {
      const int from = channel<ADJACENT_IN>(pair, member);
      const int entry = !rotates() ? 0 : FULL_TABLES ? from : pair_in_head(pair);
      cos_at[member] = offset(segment.cos, entry), sin_at[member] = offset(segment.sin, entry);
      y_at[member] = offset(segment.y, rotates() ? channel<ADJACENT_OUT>(pair, member) : from);
      if (!stores) continue;
      bias[member] = segment.layer.load_bias(output(pair, member));
      segment.adapters.prefetch_output(output(pair, member));
      if (HEAD_NORM && segment.normalised) norm[member] = segment.affine.load<1>(from);
    }
  }

  FK_FUNCTION void load_operands() {
    position = segment.positions.data[position_at];
    FK_UNROLL
    for (int member = 0; ROTATED > 0 && member < 2; ++member) {
      cos[member] = segment.cos.data[cos_at[member]];
      sin[member] = segment.sin.data[sin_at[member]];
    }
  }

  FK_FUNCTION void finish(float a, float b, SHARED Shared& shared) const {
    a += to_float(bias[0]);
    b += to_float(bias[1]);
    if (ADAPTERS > 0 && stores) {
      a += segment.adapters.term(token, output(pair, 0));
      b += segment.adapters.term(token, output(pair, 1));
    }
    if (HEAD_NORM && segment.normalised) {
      const float squares = head_sum(a * a + b * b, shared);
      const float scale = inverse_root(squares * (1.0f / HEAD_WIDTH) + segment.affine.eps);
      a = segment.affine.apply(a * scale, norm[0], 0);
      b = segment.affine.apply(b * scale, norm[1], 0);
    }
    if (!stores) return;

    Index slot = 0;
    if (segment.cached) slot = checked_slot(position, segment.slots, segment.wrap);
    if (slot < 0) return;
    GLOBAL T* y = segment.y.data + slot * segment.slot_stride;
    y[y_at[0]] = from_float<T>(rotates() ? a * to_float(cos[0]) - b * to_float(sin[0]) : a);
    y[y_at[1]] = from_float<T>(rotates() ? b * to_float(cos[1]) + a * to_float(sin[1]) : b);
  }

 private:
  static FK_FUNCTION int segment_of(const Params& p, int block) {
    int index = 0;
    FK_UNROLL
    for (int later = 1; later < SEGMENTS; ++later) index += block >= p.segments[later].first_block;
    return index;
  }

  FK_FUNCTION int head(int of_pair) const { return (first_pair + of_pair) / PAIRS_PER_HEAD; }
  FK_FUNCTION int real_head(int of_pair) const {
    return smaller<int>(head(of_pair), segment.heads - 1);
  }
  FK_FUNCTION int pair_in_head(int of_pair) const {
    return (first_pair + of_pair) % PAIRS_PER_HEAD;
  }
  FK_FUNCTION bool rotates() const { return segment.rotated && pair_in_head(pair) < ROTATED / 2; }

  template <bool ADJACENT>
  FK_FUNCTION int channel(int of_pair, int member) const {
    const int i = pair_in_head(of_pair);
    return ADJACENT || i >= ROTATED / 2 ? 2 * i + member : i + member * (ROTATED / 2);
  }

  FK_FUNCTION Index output(int of_pair, int member) const {
    return real_head(of_pair) * segment.rows_per_head + channel<ADJACENT_IN>(of_pair, member);
  }

  template <class Element>
  FK_FUNCTION Index offset(const PerHead<Element>& x, int at_channel) const {
    return outer * x.outer_stride + inner * x.inner_stride + real_head(pair) * x.head_stride +
           at_channel * x.step;
  }

  // The sum over this token's whole head.
  FK_FUNCTION float head_sum(float x, SHARED Shared& shared) const {
    x = lane_sum<PAIRS>(x);
    if (CLUSTER == 1 || !stores) return x;
    SHARED float* of_block = shared.squares[token % TOKENS];
    if (pair < CLUSTER) shared.mailbox.send(of_block + first_pair / PAIRS % CLUSTER, pair, x);
    shared.mailbox.await_all();
    x = 0.0f;
    FK_UNROLL
    for (int rank = 0; rank < CLUSTER; ++rank) x += of_block[rank];
    return x;
  }
};
