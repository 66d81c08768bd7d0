// Keys and values in the pages that a block table names. It offers what dense_keys.h offers.
//
// The queries are the last tokens of their sequence. A page outside the cache is hidden.
// Constants: PageIndex, Length, and those of pages.h.
#pragma once
#include "portable/pages.h"

constexpr int TILE = 16, EARLY_TILES = 0;
constexpr bool PREFETCHES_NEXT = SCALED;  // One tile of bytes keeps too little in flight.

struct PagedHeads {
  GLOBAL const Cached* data;
  Index head_stride;
  PageStrides strides;
  GLOBAL const float* scale;  // Null for 1.

  FK_FUNCTION float factor() const { return SCALED && scale ? *scale : 1.0f; }
};

struct KeysAndValues {
  PagedHeads key, value;
  GLOBAL const PageIndex* block_table;
  Index batch_stride, step, pages;
  Row<const Length> lengths;
  Index window;
};

// The pages of one tile.
struct TilePages {
  static constexpr bool ONE = PAGE % TILE == 0;
  Row<const PageIndex> table;
  Index pages;
  int first_key;
  int last;  // Past the end, the last key is read again: the slots there may hold anything.

  FK_FUNCTION u32 token(int key) const { return first_key + smaller(key, last); }

  // -1 if it is outside the cache.
  FK_FUNCTION Index page(int key) const {
    const Index named = table.data[(ONE ? u32(first_key) : token(key)) / PAGE * table.step];
    return named >= 0 && named < pages ? named : -1;
  }
};

template <int WIDTH, bool VALUES>
struct Tile {
  GLOBAL const Cached* head;
  const PageStrides& strides;
  TilePages pages;

  FK_FUNCTION Pack<T, VECTOR> load(int key, int channel) const {
    const Index page = pages.page(key);
    const Index offset = strides.to_slot<VALUES>(page, pages.token(key) % PAGE) +
                         strides.to_channel<VALUES, VECTOR>(channel);
    constexpr bool apart = SHUFFLED && VALUES;
    const bool exists = channel < WIDTH && page >= 0;
    return load_cached<T, VECTOR, apart>(head + offset, strides.channel, exists);
  }
};

using KeyTile = Tile<KEY_WIDTH, false>;
using ValueTile = Tile<VALUE_WIDTH, true>;

struct Sequence {
  const KeysAndValues& all;
  int batch, head;
  Index first_query;  // Its own key.
  int length;         // As far as the block table goes.

  FK_FUNCTION Sequence(const KeysAndValues& all, Index most_keys, Index queries, int batch,
                       int head)
      : all(all), batch(batch), head(head) {
    const Index given = all.lengths.data[batch * all.lengths.step];
    first_query = (given < 0 ? 0 : given) - queries;
    length = smaller(first_query + queries, most_keys);
  }

  FK_FUNCTION KeyTile keys(int first_key) const {
    return {all.key.data + head * all.key.head_stride, all.key.strides, pages(first_key)};
  }
  FK_FUNCTION ValueTile values(int first_key) const {
    return {all.value.data + head * all.value.head_stride, all.value.strides, pages(first_key)};
  }

  FK_FUNCTION bool may_show_tile(Index first_key) const {
    return first_key < length && first_query - (first_key + TILE - 1) < all.window;
  }
  FK_FUNCTION bool shows(const KeyTile& tile, int query, int key) const {
    const Index behind = first_query + query - key;
    return (key < length) & (behind >= 0) & (behind < all.window) &
           (tile.pages.page(key - tile.pages.first_key) >= 0);
  }
  FK_FUNCTION float key_scale() const { return all.key.factor(); }
  FK_FUNCTION float value_scale() const { return all.value.factor(); }

  // A lane takes a key or a value.
  FK_FUNCTION void prefetch_tile(int first_key, int lane) const {
    const TilePages tile = pages(first_key);
    const Index page = tile.page(lane % TILE);
    if (SHUFFLED || page < 0) return;
    const int slot = tile.token(lane % TILE) % PAGE;
    const auto row = [&](const PagedHeads& x) {
      return x.data + head * x.head_stride + x.strides.to_slot<false>(page, slot);
    };
    GLOBAL const Cached* first = lane < TILE ? row(all.key) : row(all.value);
    FK_UNROLL
    for (int i = 0; i < smaller(KEY_WIDTH, VALUE_WIDTH); i += 128 / sizeof(Cached))
      prefetch_line(first + i);
  }

  FK_FUNCTION TilePages pages(int first_key) const {
    const Row<const PageIndex> table = {all.block_table + batch * all.batch_stride, all.step};
    return {table, all.pages, first_key, length - 1 - first_key};
  }
};
