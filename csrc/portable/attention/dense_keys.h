// Keys and values that are two tensors. paged_keys.h offers the same for a paged cache.
#pragma once
#include "portable/attention/heads.h"

constexpr int TILE = 16;
constexpr int EARLY_TILES = 4;  // That a warp prefetches while earlier kernels run.
constexpr bool PREFETCHES_NEXT = false;

// The keys or the values of one tile.
template <int WIDTH>
struct Tile {
  Row<const T> first_row;
  int token_stride;
  int last;  // Past the end, the last row is read again, and given no weight.

  FK_FUNCTION Pack<T, VECTOR> load(int key, int channel) const {
    const Row<const T> row = {first_row.data + smaller(key, last) * token_stride, first_row.step};
    return channel < WIDTH ? row.load<VECTOR>(channel) : Pack<T, VECTOR>{};
  }
};

using KeyTile = Tile<KEY_WIDTH>;
using ValueTile = Tile<VALUE_WIDTH>;

struct KeysAndValues {
  Heads<const T> key, value;
};

// Those of one key head in one row of the batch.
struct Sequence {
  const KeysAndValues& all;
  const Index& length;
  int batch, head;

  FK_FUNCTION Sequence(const KeysAndValues& all, const Index& keys, Index, int batch, int head)
      : all(all), length(keys), batch(batch), head(head) {}

  FK_FUNCTION KeyTile keys(int first_key) const { return tile<KEY_WIDTH>(all.key, first_key); }
  FK_FUNCTION ValueTile values(int first_key) const {
    return tile<VALUE_WIDTH>(all.value, first_key);
  }

  // Only the mask hides keys here, and no number is scaled.
  FK_FUNCTION bool may_show_tile(Index first_key) const { return first_key < length; }
  FK_FUNCTION bool shows(const KeyTile&, int, int key) const { return key < int(length); }
  FK_FUNCTION float key_scale() const { return 1.0f; }
  FK_FUNCTION float value_scale() const { return 1.0f; }

  FK_FUNCTION void prefetch_tile(int first_key, int lane) const {
    prefetch_rows(all.key, KEY_WIDTH, first_key, lane);
    prefetch_rows(all.value, VALUE_WIDTH, first_key, lane);
  }

  template <int WIDTH>
  FK_FUNCTION Tile<WIDTH> tile(const Heads<const T>& x, int first_key) const {
    return {x.at(batch, head, first_key), int(x.token_stride), int(length) - 1 - first_key};
  }

  FK_FUNCTION void prefetch_rows(const Heads<const T>& x, int width, int first_key,
                                 int lane) const {
    const int rows = smaller<int>(TILE, length - first_key);
    const bool contiguous = x.token_stride == width;
    if (lane < (contiguous ? 1 : rows)) {
      prefetch(x.at(batch, head, first_key + lane).data,
               (contiguous ? rows : 1) * width * sizeof(T));
    }
  }
};
