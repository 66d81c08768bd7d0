// The cosines and sines of a thread's pairs.
//
// With AXES = 0 the tables have a row for each row of the tensor. Otherwise it is looked up: by a
// position and its offset, or if PACKED by the token's place in its sequence. With several axes a
// token has a position on each, and each pair belongs to one of them.
// Constants: Cosine, Sine, Position, ANGLES (both tables are the angles), FULL_TABLES,
// ADJACENT_TABLES, BACKWARD, AXES, INTERLEAVED, OFFSETS, PACKED, SKIPS_POSITIONS.
#pragma once
#include "portable/rotary/angles.h"
#include "portable/rotary/pairs.h"

using Entries = Pairs<ADJACENT_TABLES && FULL_TABLES>;

struct CosSin {
  Entries cos, sin;

  // Unless it `rotates`, the vectors stay as they are.
  template <bool ADJACENT, class From>
  FK_FUNCTION Pairs<ADJACENT> apply(From& x, bool rotates) {
    Pairs<ADJACENT> y;
    FK_UNROLL
    for (int i = 0; i < 2 * VECTOR; ++i) y.values[i] = x.values[i];
    if (!rotates) return y;
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      const float a = x.member(i, 0), b = x.member(i, 1);
      const float sin_a = BACKWARD ? -sin.member(i, 1) : sin.member(i, 0);
      const float sin_b = BACKWARD ? -sin.member(i, 0) : sin.member(i, 1);
      y.member(i, 0) = a * cos.member(i, 0) - b * sin_a;
      y.member(i, 1) = b * cos.member(i, 1) + a * sin_b;
    }
    return y;
  }
};

// A token's row of the tables on each axis. If one is missing, it is row 0.
struct Lookup {
  Index rows[AXES ? AXES : 1] = {};
  bool found = true;
};

struct Tables {
  Rows<const Cosine> cos;  // These two are at row 0 if the row is looked up.
  Rows<const Sine> sin;
  Rows<const Cosine> column_cos;  // For the second of an image's PARTS.
  Rows<const Sine> column_sin;
  Index rows, cos_stride, sin_stride, wrap;
  Rows<const Position> positions;  // Its channels are the axes. If PACKED, it counts the tokens.
  Rows<const Position> offsets;
  Row<const Position> boundaries;
  Index sequences;
  Index limits[AXES ? AXES : 1];  // Where an axis's pairs start; if INTERLEAVED, where they end.

  FK_FUNCTION Index boundary(int i) const { return boundaries.data[i * boundaries.step]; }

  FK_FUNCTION Index within_sequence(Index token) const {
    int low = 0, high = sequences;
    if (token < boundary(low) || token >= boundary(high)) return rows;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (boundary(middle) <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return token - boundary(low);
  }

  FK_FUNCTION Index position(const Place& place, int axis) const {
    if constexpr (PACKED) return within_sequence(positions.offset(place));
    const Index given = positions.at(place).data[axis * positions.step];
    return OFFSETS ? given + *offsets.at(place).data : given;
  }

  FK_FUNCTION Lookup look_up(const Place& place) const {
    Lookup lookup;
    FK_UNROLL
    for (int axis = 0; axis < AXES; ++axis) {
      Index row = position(place, axis);
      if (!SKIPS_POSITIONS && wrap && row < 0) row += rows;
      const bool inside = row >= 0 && row < rows;
      lookup.rows[axis] = inside ? row : 0;
      lookup.found &= inside;
    }
    if (!SKIPS_POSITIONS && !lookup.found) fail("a position is outside the rotary table");
    return lookup;
  }

  FK_FUNCTION bool owns(int axis, int pair) const {
    const int limit = limits[axis];
    return INTERLEAVED ? pair % (AXES ? AXES : 1) == axis && pair < limit : pair >= limit;
  }

  // Each axis overwrites its own pairs.
  template <class T>
  FK_FUNCTION Entries entries(const Row<const T>& first, Index stride, const Lookup& lookup,
                              int pair) const {
    Entries all;
    FK_UNROLL
    for (int axis = 0; axis < (AXES ? AXES : 1); ++axis) {
      const Row<const T> row = {first.data + lookup.rows[axis] * stride, first.step};
      Entries own;
      FK_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        const int entry = FULL_TABLES ? rotated_channel<ADJACENT_TABLES>(pair, vector) : pair;
        own.set(vector, row.template load<VECTOR>(entry));
      }
      FK_UNROLL
      for (int i = 0; i < 2 * VECTOR; ++i) {
        if (axis == 0 || owns(axis, pair + i / 2))
          all.member(i / 2, i % 2) = own.member(i / 2, i % 2);
      }
    }
    return all;
  }

  FK_FUNCTION CosSin cos_sin(const Place& place, const Lookup& lookup, int part, int pair) const {
    CosSin cos_sin;
    cos_sin.cos = entries(part ? column_cos.at(place) : cos.at(place), cos_stride, lookup, pair);
    if constexpr (ANGLES) {
      cosines_and_sines<(FULL_TABLES ? 2 : 1) * VECTOR>(cos_sin.cos.values, cos_sin.sin.values);
      FK_UNROLL
      for (int i = 0; !FULL_TABLES && i < VECTOR; ++i) {
        cos_sin.cos.member(i, 1) = cos_sin.cos.member(i, 0);
        cos_sin.sin.member(i, 1) = cos_sin.sin.member(i, 0);
      }
    } else {
      cos_sin.sin = entries(part ? column_sin.at(place) : sin.at(place), sin_stride, lookup, pair);
    }
    return cos_sin;
  }
};
