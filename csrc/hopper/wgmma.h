// wgmma: asynchronous accumulators[64 x N] += a[64 x 16] b[N x 16]^T by a warpgroup, which is four
// warps. Each warp has 16 rows of the accumulators, as N / 8 fragments like those of mma().
#pragma once
#include "hopper/barriers.h"

// A matrix in shared memory, as boxes of 128-byte rows. A row runs along the summed axis, or, if
// TRANSPOSED, across it; each further 64 of the other axis are then `box_bytes` on.
template <bool TRANSPOSED>
struct SharedMatrix {
  Index descriptor;

  FK_FUNCTION SharedMatrix(const void* start, u32 box_bytes = 16) {
    constexpr Index SWIZZLE_128 = 1LL << 62, EIGHT_ROWS = Index(1024 / 16) << 32;
    descriptor =
        SWIZZLE_128 | EIGHT_ROWS | (box_bytes / 16) << 16 | shared_address(start) % (1 << 18) / 16;
  }

  FK_FUNCTION SharedMatrix operator+(u32 bytes) const {
    SharedMatrix moved = *this;
    moved.descriptor = descriptor >> 32 << 32 | (u32(descriptor) + bytes / 16);
    return moved;
  }
};

// Comes before wgmmas whose registers other instructions have touched.
FK_FUNCTION void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FK_FUNCTION void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than PENDING of the committed groups are unfinished.
template <int PENDING>
FK_FUNCTION void wgmma_await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across the calls above.
template <int N>
FK_FUNCTION void pin(float (&accumulators)[N]) {
  FK_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}

template <int N>
FK_FUNCTION void pin(u32 (&words)[N]) {
  FK_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

// Inline assembly has no arrays, so each width spells out its registers.
#define FK_4(i)                                                                \
  "+f"(accumulators[i]), "+f"(accumulators[i + 1]), "+f"(accumulators[i + 2]), \
      "+f"(accumulators[i + 3])
#define FK_16(i) FK_4(i), FK_4(i + 4), FK_4(i + 8), FK_4(i + 12)
#define FK_ACCUMULATORS_32 FK_16(0)
#define FK_ACCUMULATORS_64 FK_ACCUMULATORS_32, FK_16(16)
#define FK_ACCUMULATORS_96 FK_ACCUMULATORS_64, FK_16(32)
#define FK_ACCUMULATORS_128 FK_ACCUMULATORS_96, FK_16(48)
#define FK_ACCUMULATORS_160 FK_ACCUMULATORS_128, FK_16(64)
#define FK_ACCUMULATORS_192 FK_ACCUMULATORS_160, FK_16(80)
#define FK_ACCUMULATORS_224 FK_ACCUMULATORS_192, FK_16(96)
#define FK_ACCUMULATORS_256 FK_ACCUMULATORS_224, FK_16(112)
#define FK_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FK_NAMES_64 FK_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FK_NAMES_96 FK_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FK_NAMES_128 FK_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FK_NAMES_160 FK_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define FK_NAMES_192 FK_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define FK_NAMES_224 \
  FK_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define FK_NAMES_256 \
  FK_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define FK_WGMMA(n, k, type, adds, operands, ...)                                  \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %" #adds                       \
               ", 0;"                                                              \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type \
               " {" FK_NAMES_##n "}, " operands ";}"                               \
               : FK_ACCUMULATORS_##n                                               \
               : __VA_ARGS__)

#define FK_FOR_TYPE(n, ...)               \
  if constexpr (is_same<T, f16>) {        \
    FK_WGMMA(n, 16, "f16", __VA_ARGS__);  \
  } else {                                \
    FK_WGMMA(n, 16, "bf16", __VA_ARGS__); \
  }

// Without `adds` the accumulators are overwritten. `a` is in shared memory, or an mma() fragment.
// multiply_tf32() takes 8 floats from each row, and no transposed operand.
// multiply_fp8() takes 32 e4m3 numbers from each row, and accumulates in only about 14 bits.
#define FK_WGMMAS(n, i0, i1, i2, i3, i4, i5, i6)                                                  \
  template <bool A, bool B>                                                                       \
  FK_FUNCTION void multiply(float (&accumulators)[n / 2], SharedMatrix<A> a, SharedMatrix<B> b,   \
                            bool adds) {                                                          \
    FK_FOR_TYPE(n, i0, "%" #i1 ", %" #i2 ", adds, 1, 1, %" #i3 ", %" #i4, "r"(int(adds)),         \
                "l"(a.descriptor), "l"(b.descriptor), "n"(int(A)), "n"(int(B)))                   \
  }                                                                                               \
  template <bool A, bool B>                                                                       \
  FK_FUNCTION void multiply_tf32(float (&accumulators)[n / 2], SharedMatrix<A> a,                 \
                                 SharedMatrix<B> b, bool adds) {                                  \
    FK_WGMMA(n, 8, "tf32", i0, "%" #i1 ", %" #i2 ", adds, 1, 1", "r"(int(adds)),                  \
             "l"(a.descriptor), "l"(b.descriptor));                                               \
  }                                                                                               \
  template <bool B>                                                                               \
  FK_FUNCTION void multiply(float (&accumulators)[n / 2], const u32* a, SharedMatrix<B> b,        \
                            bool adds){                                                           \
      FK_FOR_TYPE(n, i0, "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", adds, 1, 1, %" #i6, \
                  "r"(int(adds)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor),  \
                  "n"(int(B)))} FK_FUNCTION void multiply_fp8(float (&accumulators)[n / 2],       \
                                                              SharedMatrix<false> a,              \
                                                              SharedMatrix<false> b, bool adds) { \
    FK_WGMMA(n, 32, "e4m3", i0, "%" #i1 ", %" #i2 ", adds, 1, 1", "r"(int(adds)),                 \
             "l"(a.descriptor), "l"(b.descriptor));                                               \
  }

FK_WGMMAS(32, 16, 17, 18, 19, 20, 21, 22)
FK_WGMMAS(64, 32, 33, 34, 35, 36, 37, 38)
FK_WGMMAS(96, 48, 49, 50, 51, 52, 53, 54)
FK_WGMMAS(128, 64, 65, 66, 67, 68, 69, 70)
FK_WGMMAS(160, 80, 81, 82, 83, 84, 85, 86)
FK_WGMMAS(192, 96, 97, 98, 99, 100, 101, 102)
FK_WGMMAS(224, 112, 113, 114, 115, 116, 117, 118)
FK_WGMMAS(256, 128, 129, 130, 131, 132, 133, 134)
