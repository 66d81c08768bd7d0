// A float32 is the sum of TERMS bfloat16 numbers, divided by TERM_GAIN. With that gain, even the
// terms of a subnormal number are exact.
#pragma once

constexpr int TERMS = 3;
constexpr float TERM_GAIN = 0x1p40f;
