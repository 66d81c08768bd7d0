// RoPE on a GEMM's accumulators, after an RMS norm of each head where it has one. A pair is a
// channel of each half of a head, or two ADJACENT ones. A tile holds whole heads, and a lane both
// channels of its pairs, so one entry of a table serves every head.
// Constants: ADJACENT, HEAD_WIDTH, HEAD_NORM, HeadAffine, Table, FULL_TABLES, TABLE_VECTOR.
#pragma once
#include "portable/gemm/epilogue.h"

struct RopeEpilogue {
  static constexpr int RUN = TABLE_VECTOR / 2;  // The fragments that one load of a table serves.

  struct {
    Index rotated, normalised;
    HeadAffine affine;
  } parts[PARTS];
  // Cosines and sines for each row, which counts tokens along two axes, such as batch and step.
  struct {
    const Table* data;
    Index outer_stride, inner_stride;
  } tables[2];
  Index inner_tokens;

  // With few rows, the weights have pushed the tables out of L2 since the layer before.
  FK_FUNCTION void prefetch(const Problem& p, const Tile& tile, int first_row, int lane) const {
    const Table* entries = entries_of(smaller<int>(first_row + lane % 16, p.rows - 1), lane / 16);
    FK_UNROLL
    for (int i = 0; i < HEAD_WIDTH / (FULL_TABLES ? 1 : 2); i += 64 / sizeof(Table))
      prefetch_line(entries + i);
    if (HEAD_NORM && parts[tile.part].normalised && lane < HEAD_WIDTH / 16)
      prefetch_line(parts[tile.part].affine.weight + 16 * lane);
  }

  // In place, on a warp's 16 rows. The bias is added first.
  FK_FUNCTION void apply(const Problem& p, const Tile& tile, int first_row, int lane,
                         Accumulators& accumulators, const Biases& biases) const {
    FK_UNROLL
    for (int n = 0; BIASED && n < TILE_N / 2; ++n)
      accumulators[n] += biases.of(n / 4, lane).at[n % 2];
    if (HEAD_NORM && parts[tile.part].normalised)
      normalise(parts[tile.part].affine, lane, accumulators);
    if (!parts[tile.part].rotated) return;
    FK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 token = smaller<int>(first_row + lane / 4 + 8 * half, p.rows - 1);
      ADJACENT ? turn_neighbours(token, lane, accumulators + 2 * half)
               : turn_halves(token, lane, accumulators + 2 * half);
    }
  }

 private:
  // A lane's two entries for each fragment of a run.
  using Entries = Pack<Table, TABLE_VECTOR>;

  // Four lanes share a row of a head.
  static FK_FUNCTION void normalise(const HeadAffine& affine, int lane,
                                    Accumulators& accumulators) {
    constexpr int HELD = HEAD_WIDTH ? HEAD_WIDTH / 2 : 1, HEADS = TILE_N / 2 / HELD;
    float scales[HEADS][2] = {};
    FK_UNROLL
    for (int n = 0; n < HEADS * HELD; ++n)
      scales[n / HELD][n / 2 % 2] += accumulators[n] * accumulators[n];
    FK_UNROLL
    for (int i = 0; i < 2 * HEADS; ++i) {
      float& scale = scales[i / 2][i % 2];
      scale = inverse_root(lane_sum<4>(scale) * (0.5f / HELD) + affine.eps);
    }
    FK_UNROLL
    for (int first = 0; first < HELD; first += 4) {
      const auto weights = affine.load<2>(2 * first + lane % 4 * 2);
      FK_UNROLL
      for (int i = 0; i < 4 * HEADS; ++i) {
        float& x = accumulators[i / 4 * HELD + first + i % 4];
        x = affine.weigh(x * scales[i / 4][i / 2 % 2], weights, i % 2);
      }
    }
  }

  // Those of the cosines, or of the sines.
  FK_FUNCTION const Table* entries_of(u32 token, int table) const {
    const u32 outer = token / u32(inner_tokens), inner = token % u32(inner_tokens);
    return tables[table].data + outer * tables[table].outer_stride +
           inner * tables[table].inner_stride;
  }

  // These two take one of a lane's two rows, whose first accumulator is given.
  FK_FUNCTION void turn_neighbours(u32 token, int lane, float* row) const {
    const Table* entries[2] = {entries_of(token, 0), entries_of(token, 1)};
    FK_UNROLL
    for (int channel = 0; channel < HEAD_WIDTH; channel += 8 * RUN) {
      float factors[2][TABLE_VECTOR];
      FK_UNROLL
      for (int table = 0; table < 2; ++table) {
        const Entries run = FULL_TABLES ? load_run(entries[table] + channel, lane) : Entries{};
        FK_UNROLL
        for (int i = 0; i < TABLE_VECTOR; ++i) {
          const int pair = channel / 2 + i / 2 * 4 + lane % 4;
          factors[table][i] = FULL_TABLES ? run[i] : to_float(entries[table][pair]);
        }
      }
      FK_UNROLL
      for (int column = channel; column < TILE_N; column += HEAD_WIDTH) {
        FK_UNROLL
        for (int i = 0; i < TABLE_VECTOR; i += 2) {
          float &a = row[column / 2 + 2 * i], &b = row[column / 2 + 2 * i + 1];
          const float turned = a * factors[0][i] - b * factors[1][i];
          b = b * factors[0][i + 1] + a * factors[1][i + 1], a = turned;
        }
      }
    }
  }

  FK_FUNCTION void turn_halves(u32 token, int lane, float* row) const {
    FK_UNROLL
    for (int channel = 0; channel < HEAD_WIDTH / 2; channel += 8 * RUN) {
      Entries cos[2], sin[2];
      FK_UNROLL
      for (int i = 0; i < (FULL_TABLES ? 4 : 2); ++i) {
        const Table* entries = entries_of(token, i % 2);
        (i % 2 ? sin : cos)[i / 2] = load_run(entries + channel + i / 2 * HEAD_WIDTH / 2, lane);
      }
      FK_UNROLL
      for (int column = channel; column < TILE_N; column += HEAD_WIDTH) {
        FK_UNROLL
        for (int i = 0; i < TABLE_VECTOR; ++i) {
          float& a = row[column / 2 + i / 2 * 4 + i % 2];
          float& b = (&a)[HEAD_WIDTH / 4];
          const float turned = a * cos[0][i] - b * sin[0][i];
          b = b * cos[FULL_TABLES][i] + a * sin[FULL_TABLES][i], a = turned;
        }
      }
    }
  }

  // A load costs a cycle for each row that it touches, however little it takes. So each of four
  // lanes loads all of one fragment's entries, and they trade.
  static FK_FUNCTION Entries load_run(const Table* first, int lane) {
    Entries x = load<TABLE_VECTOR>(first + lane % 4 * TABLE_VECTOR);
    FK_UNROLL
    for (int bit = 1; bit < RUN; bit *= 2) {
      FK_UNROLL
      for (int low = 0; low < RUN; ++low) {
        if (low & bit) continue;
        const u32 a = x.words[low], b = x.words[low + bit];
        const u32 traded = float_as_bits(shuffle_xor(bits_as_float(lane & bit ? a : b), bit));
        x.words[low] = lane & bit ? traded : a, x.words[low + bit] = lane & bit ? b : traded;
      }
    }
    return x;
  }
};
