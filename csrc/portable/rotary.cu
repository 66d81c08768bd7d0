// (a, b) -> (a cos_a - b sin_a, b cos_b + a sin_b) for each pair of the rotated channels of a row,
// or if BACKWARD the transpose of that. The other channels are copied.
//
// SEGMENTS tensors, such as queries, keys and values, share a launch. A bit for each says whether
// its rows are first NORMALISED by their RMS, whether they take ROPE at all, and whether they are
// CACHED or stored in a tensor. The segments' blocks follow each other. A row has PARTS parts of
// WIDTH channels: one, or in an image two, each with its own tables. TEAM threads share a part.
// The tables are found and read once for REPEATS rows.
// Constants: In, Out, Normalised (what the norm rounds to), HeadAffine, ADJACENT_IN, ADJACENT_OUT,
// RANK, THREADS, those above, and those of the headers.
#include "portable/rotary/cache.h"
#include "portable/rotary/tables.h"

struct RopeSegment {
  Shape shape;
  RepeatedRows<const In> x;
  RepeatedRows<Out> y;
  Index in_place;
  HeadAffine affine;
  Tables tables;
  Cache cache;
  Index first_block;
};

struct Params {
  RopeSegment segments[SEGMENTS];
};

static_assert(!NORMALISED || 32 % TEAM == 0);
using Weights = HeadAffine::Loaded<VECTOR>;

FK_FUNCTION float inverse_rms(const Pack<In, VECTOR> (&x)[2], float eps) {
  float squares = 0.0f;
  FK_UNROLL
  for (int i = 0; i < 2 * VECTOR; ++i)
    squares += x[i / VECTOR][i % VECTOR] * x[i / VECTOR][i % VECTOR];
  return inverse_root(lane_sum<TEAM>(squares) * (1.0f / WIDTH) + eps);
}

FK_FUNCTION void normalise(Pairs<ADJACENT_IN>& x, float scale, const HeadAffine& affine,
                           const Weights (&weights)[2]) {
  FK_UNROLL
  for (int i = 0; i < 2 * VECTOR; ++i) {
    const float value = affine.apply(x.values[i] * scale, weights[i / VECTOR], i % VECTOR);
    x.values[i] = rounded_to<Normalised>(value);
  }
}

template <int SEGMENT>
FK_FUNCTION void rotate(const RopeSegment& s, Index block) {
  constexpr bool normalised = NORMALISED >> SEGMENT & 1, takes_rope = ROPE >> SEGMENT & 1;
  constexpr bool cached = CACHED >> SEGMENT & 1;
  const Index item = block * THREADS + thread_index(), row = item / (TEAM * PARTS);
  // Spare threads repeat the last row, since every lane takes part in the norm's shuffles.
  const Place place = s.shape.locate(smaller(row, s.shape.rows - 1));
  const int part = item / TEAM % PARTS, pair = item % TEAM * VECTOR;
  release_successor();
  wait_for_predecessors();

  // Ask for all that needs no lookup, then for what does.
  Pack<In, VECTOR> loaded[REPEATS][2] = {};
  Weights weights[2] = {};
  FK_UNROLL
  for (int vector = 0; vector < 2; ++vector) {
    if (!has_vector(pair, vector)) continue;
    const int channel = part * WIDTH + channel_of<ADJACENT_IN>(pair, vector);
    FK_UNROLL
    for (int r = 0; r < REPEATS; ++r) loaded[r][vector] = s.x.at(place, r).load<VECTOR>(channel);
    if constexpr (normalised) weights[vector] = s.affine.load<VECTOR>(channel);
  }
  const Index position = cached ? *s.cache.positions.at(place).data : 0;
  const float divisor = cached ? s.cache.divisor() : 1.0f;
  const Lookup lookup = takes_rope || SKIPS_SLOTS ? s.tables.look_up(place) : Lookup();
  CosSin cos_sin;
  if constexpr (takes_rope)
    cos_sin = s.tables.cos_sin(place, lookup, part, smaller(pair, PAIRS - VECTOR));
  const Index slot = cached ? s.cache.checked(position) : 0;

  const bool rotates = takes_rope && (2 * TEAM * VECTOR == ROTATED || pair < PAIRS) &&
                       (lookup.found || !SKIPS_POSITIONS);
  const bool skipped = slot < 0 || (!lookup.found && (cached ? SKIPS_SLOTS : s.in_place));
  float scales[REPEATS] = {};
  FK_UNROLL
  for (int r = 0; normalised && r < REPEATS; ++r) scales[r] = inverse_rms(loaded[r], s.affine.eps);
  if (skipped || row >= s.shape.rows) return;  // Only after the shuffles.
  FK_UNROLL
  for (int r = 0; r < REPEATS; ++r) {
    Pairs<ADJACENT_IN> x;
    x.set(0, loaded[r][0]), x.set(1, loaded[r][1]);
    if constexpr (normalised) normalise(x, scales[r], s.affine, weights);
    const Pairs<ADJACENT_OUT> y = cos_sin.apply<ADJACENT_OUT>(x, rotates);
    FK_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      if (!has_vector(pair, vector)) continue;
      const int channel = part * WIDTH + (rotates ? channel_of<ADJACENT_OUT>(pair, vector)
                                                  : channel_of<ADJACENT_IN>(pair, vector));
      const float* values = y.values + vector * VECTOR;
      if constexpr (cached) {
        s.cache.store<!takes_rope>(place, r, slot, channel, values, divisor);
      } else {
        const Row<Out> to = s.y.at(place, r);
        store_whole(to.data + (VECTOR == 1 ? channel * to.step : channel),
                    Pack<Out, VECTOR>::of(values));
      }
    }
  }
}

// A constant index keeps a segment's fields out of registers.
template <int SEGMENT>
FK_FUNCTION void rotate_in_segment(const Params& p, u32 block) {
  const RopeSegment& s = p.segments[SEGMENT];
  if constexpr (SEGMENT > 0) {
    if (block < s.first_block) return rotate_in_segment<SEGMENT - 1>(p, block);
  }
  rotate<SEGMENT>(s, block - s.first_block);
}

FK_KERNEL(rotary, THREADS, 1) { rotate_in_segment<SEGMENTS - 1>(p, block_from_end()); }
