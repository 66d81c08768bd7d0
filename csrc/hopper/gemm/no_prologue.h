// For a GEMM whose `a` is ready when it starts. norm_prologue.h describes these functions.
#pragma once

struct Prologue {
  struct Shared {};

  Index unused;

  FK_FUNCTION u32 claim_first() const { return 0; }
  FK_FUNCTION void normalise(Shared&, u32) const {}
  FK_FUNCTION void await_rows() const {}
};
