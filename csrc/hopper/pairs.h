// Arithmetic on words that hold two 16-bit numbers. Each result is rounded, and none is contracted.
#pragma once

#define FK_ON_PAIRS(name, instruction)                              \
  template <class Element>                                          \
  FK_FUNCTION u32 name(u32 a, u32 b) {                              \
    if constexpr (is_same<Element, f16>) {                          \
      asm(instruction ".rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));  \
    } else {                                                        \
      asm(instruction ".rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    }                                                               \
    return a;                                                       \
  }

FK_ON_PAIRS(add_pairs, "add")
FK_ON_PAIRS(multiply_pairs, "mul")
