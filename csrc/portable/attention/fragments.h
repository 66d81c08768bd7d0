// A warp's 16 rows as fragments of mma(): each lane has a share of two of them.
// Constants: T, RESULT_VECTOR.
#pragma once

constexpr int padded_width(int width) { return (width + 31) / 32 * 32; }

// The place in a lane's fragments of its i-th value of a row, and that value's column less 2t,
// where t is lane % 4.
FK_FUNCTION int place(int row, int i) { return i / 2 * 4 + 2 * row + i % 2; }
FK_FUNCTION int column(int i) { return i / 2 * 8 + i % 2; }

// The whole warp calls this. Only lanes for which it `stores` write anything.
template <int WIDTH>
FK_FUNCTION void store_row(GLOBAL T* y, const float* accumulators, int row, float factor,
                           bool stores, int t) {
  constexpr int COLUMNS = padded_width(WIDTH);
  const auto value = [&](int i) { return accumulators[place(row, i)] * factor; };
  if constexpr (RESULT_VECTOR == 4) {
    // Neighbours swap a pair, so that four lanes fill a whole sector of memory.
    FK_UNROLL
    for (int i = 0; i < COLUMNS / 4; i += 4) {
      const u32 left = round_pair<T>(value(i), value(i + 1)),
                right = round_pair<T>(value(i + 2), value(i + 3));
      const u32 swapped = float_as_bits(shuffle_xor(bits_as_float(t % 2 ? left : right), 1));
      const int channel = column(i) + t % 2 * 8 + t / 2 * 4;
      Pack<T, 4> four;
      four.words[0] = t % 2 ? swapped : left, four.words[1] = t % 2 ? right : swapped;
      if (stores && (WIDTH == COLUMNS || channel < WIDTH)) store(y + channel, four);
    }
  } else {
    FK_UNROLL
    for (int i = 0; i < COLUMNS / 4; ++i) {
      if (stores && column(i) + 2 * t < WIDTH) y[column(i) + 2 * t] = from_float<T>(value(i));
    }
  }
}
