// Stands in for csrc/hopper/wgmma.h. A wgmma runs only when it is awaited, so results read too
// early, or operands released too early, give wrong results.
#pragma once
#include "hopper/tma.h"
#include "portable/fp8.h"

template <bool TRANSPOSED>
struct SharedMatrix {
  const char* start;
  u32 box_bytes;

  SharedMatrix(const void* start, u32 box_bytes = 0)
      : start(static_cast<const char*>(start)), box_bytes(box_bytes) {}
  SharedMatrix operator+(u32 bytes) const { return {start + bytes, box_bytes}; }

  float at(int row, int k) const {
    const int offset =
        TRANSPOSED ? row / 64 * box_bytes + 128 * k + row % 64 * 2 : 128 * row + 2 * k;
    return to_float(T{*swizzled(start + offset, 128)});
  }
};

inline void wgmma_begin() {}
inline void wgmma_commit() { emulator::commit(); }
template <int PENDING>
void wgmma_await() {
  emulator::run_committed(PENDING);
  warp_barrier();
}
template <class Registers>
void pin(Registers&) {}

// The 16 values of each of a lane's two rows.
struct LeftRows {
  float at[2][16];
};

template <int N, bool B>
void accumulate(float (&accumulators)[N], const LeftRows& a, SharedMatrix<B> b, bool adds) {
  const int t = thread_index() % 4;
  for (int n = 0; n < N; ++n) {
    if (!adds) accumulators[n] = 0.0f;
    for (int k = 0; k < 16; ++k)
      accumulators[n] += a.at[n / 2 % 2][k] * b.at(n / 4 * 8 + 2 * t + n % 2, k);
  }
}

template <int N, bool A, bool B>
void multiply(float (&accumulators)[N], SharedMatrix<A> a, SharedMatrix<B> b, bool adds) {
  const int row = thread_index() / 32 % 4 * 16 + thread_index() % 32 / 4;
  emulator::defer([=, &accumulators] {
    LeftRows rows;
    for (int i = 0; i < 32; ++i) rows.at[i / 16][i % 16] = a.at(row + i / 16 * 8, i % 16);
    accumulate(accumulators, rows, b, adds);
  });
}

template <int N, bool B>
void multiply(float (&accumulators)[N], const u32* a, SharedMatrix<B> b, bool adds) {
  const emulator::Message* quad =
      emulator::exchange({a[0], a[1], a[2], a[3]}) + thread_index() % 32 / 4 * 4;
  LeftRows rows;
  for (int half = 0; half < 2; ++half) {
    for (int k = 0; k < 16; ++k)
      rows.at[half][k] = to_float(T{u16(quad[k % 8 / 2].words[half + k / 8 * 2] >> k % 2 * 16)});
  }
  emulator::defer([=, &accumulators] { accumulate(accumulators, rows, b, adds); });
}

// `number(address)` decodes one of so many BYTES.
template <int BYTES, int N, class Number>
void multiply_as(float (&accumulators)[N], SharedMatrix<false> a, SharedMatrix<false> b, bool adds,
                 Number number) {
  const int row = thread_index() / 32 % 4 * 16 + thread_index() % 32 / 4, t = thread_index() % 4;
  const auto at = [=](SharedMatrix<false> x, int of_row, int byte) {
    return number(swizzled(x.start + 128 * of_row + byte, 128));
  };
  emulator::defer([=, &accumulators] {
    for (int n = 0; n < N; ++n) {
      if (!adds) accumulators[n] = 0.0f;
      for (int k = 0; k < 32; k += BYTES)
        accumulators[n] += at(a, row + n / 2 % 2 * 8, k) * at(b, n / 4 * 8 + 2 * t + n % 2, k);
    }
  });
}

template <int N>
void multiply_fp8(float (&accumulators)[N], SharedMatrix<false> a, SharedMatrix<false> b,
                  bool adds) {
  multiply_as<1>(accumulators, a, b, adds,
                 [](void* x) { return Fp8<e4m3fn>::decode(*(e4m3fn*)x); });
}

template <int N, bool A, bool B>
void multiply_tf32(float (&accumulators)[N], SharedMatrix<A> a, SharedMatrix<B> b, bool adds) {
  multiply_as<4>(accumulators, a.start, b.start, adds,
                 [](void* x) { return tf32_to_float(*(u32*)x); });
}
