// Groups along the sum, for operands that are stored group by group.
#pragma once

struct Span {
  Index start, length;  // The length is 0 if there is no such group.
  Index first_word;     // Of its packed scales, which start a new word in each group.
};

struct Lengths {
  GLOBAL const int* data;
  Index step, groups, depth;

  // The group of number `k`. schedule_groups.cu reports the lengths that are refused here.
  FK_FUNCTION Span span_of(Index k) const {
    Span span = {};
    for (int group = 0; group < groups; ++group) {
      span.length = data[group * step];
      if (span.length < 0 || span.length % 128 || span.start + span.length > depth) break;
      if (k < span.start + span.length) return span;
      span.start += span.length, span.first_word += ceil_div<Index>(span.length, 4 * 128);
    }
    return {};
  }
};
