// RoPE: each pair (a, b) becomes (a cos - b sin, b cos + a sin).
#pragma once
#include "rows.h"
#include "tiles.h"

struct RotaryParams {
  Shape shape;
  Rows x, cos, sin, y;
  Index unit_rows, width, pairs;
  Index adjacent_in, adjacent_out;  // Whether a pair's channels are neighbours.
  Index full_tables;                // With an entry for each channel, and not for each pair.
};

// The first or the second channel of every pair.
inline Row members(Row row, int which, bool adjacent, Index pairs) {
  return adjacent ? Row{row.from(which).data, row.dtype, 2 * row.step} : row.from(which * pairs);
}

inline void rotary(const RotaryParams& p, Worker& worker) {
  const Panel x(worker, 2, p.width), cos(worker, 2, p.pairs), sin(worker, 2, p.pairs);
  const Index rest = p.width - 2 * p.pairs;
  for_each_row(p.shape, p.unit_rows, worker, [&](const Place& place) {
    const auto read = [&](Row row, bool full, Panel to) {
      for (int which : {0, 1})
        (full ? members(row, which, p.adjacent_in, p.pairs) : row).read(p.pairs, to[which]);
    };
    const Row source = p.x.at(place), target = p.y.at(place);
    read(source, true, x);
    read(p.cos.at(place), p.full_tables, cos);
    read(p.sin.at(place), p.full_tables, sin);
    for (Index i = 0; i < p.pairs; i += LANES) {
      const Vec a = load(x[0] + i), b = load(x[1] + i);
      store(a * load(cos[0] + i) - b * load(sin[0] + i), x[0] + i);
      store(b * load(cos[1] + i) + a * load(sin[1] + i), x[1] + i);
    }
    for (int which : {0, 1})
      members(target, which, p.adjacent_out, p.pairs).write(p.pairs, x[which]);
    if (rest) {
      source.from(2 * p.pairs).read(rest, x[0]);
      target.from(2 * p.pairs).write(rest, x[0]);
    }
  });
}
