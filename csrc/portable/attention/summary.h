// The summary of a mask, a bias and causality, made once and read by every layer that shares them.
#pragma once
#include "portable/attention/heads.h"

// A tile of one head's queries, or of its keys.
struct Job {
  int batch, head, tile;
};

// A tile that is not hidden. In a plain one, every score stays as it is, but for a computed bias.
// That one's inputs which vary by score are then constant along each row of the tile.
struct Visit {
  u32 word;

  static FK_FUNCTION Visit of(int tile, bool mixed) { return {2u * tile + mixed}; }
  FK_FUNCTION int tile() const { return word / 2; }
  FK_FUNCTION bool mixed() const { return word % 2; }
};

struct Summary {
  Heads<u32> lists;     // For each tile of queries: a count, at least 1, and that many visits.
  Heads<u32> bits;      // For each query: the mask, 32 keys to a word.
  GLOBAL u32* counter;  // Deals work to persistent blocks. It is 0 between launches.

  FK_FUNCTION GLOBAL const u32* list(Job job) const {
    return lists.at(job.batch, job.head, job.tile).data;
  }
};

FK_FUNCTION u32 lowest_bits(int count) {
  return count >= 32 ? ~0u : count <= 0 ? 0u : (1u << count) - 1;
}
