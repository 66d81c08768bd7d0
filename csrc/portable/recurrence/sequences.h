// Where each sequence of linear attention lies in its tensors. Constants: Boundary.
#pragma once
#include "portable/recurrence/axes.h"

struct Span {
  int batch;
  Index start, end;
};

struct Sequences {
  Row<const Boundary> boundaries;  // Null unless the sequences are packed.
  Index count, tokens;

  FK_FUNCTION Index boundary(int sequence) const {
    return boundaries.data[sequence * boundaries.step];
  }

  FK_FUNCTION Span span(int sequence) const {
    if (!boundaries.data) return {sequence, 0, tokens};
    const Index start = boundary(sequence), end = boundary(sequence + 1);
    const bool starts_well = sequence ? start >= 0 : start == 0;
    const bool ends_well = sequence + 1 < count ? end <= tokens : end == tokens;
    if (starts_well && ends_well && start <= end) return {0, start, end};
    fail("the boundaries do not rise from 0 to the number of tokens");
    return {0, 0, 0};
  }
};
