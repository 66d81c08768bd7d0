// What a GEMM asks of its `Prologue`. Each kind replaces some of this, and describes that.
#pragma once

struct IdlePrologue {
  static constexpr bool SCALES_LAST = false;
  static constexpr int STAGE_BYTES = 0;  // That load_stage() adds to each stage.

  struct Shared {};

  // norm_prologue.h
  FK_FUNCTION u32 claim_first() const { return 0; }
  template <class Shared>
  FK_FUNCTION void normalise(Shared&, u32) const {}
  FK_FUNCTION void await_rows() const {}

  // rms_prologue.h
  template <class Shared>
  FK_FUNCTION void load_stage(Shared&, int, u32, Barrier&) const {}
  FK_FUNCTION void scale(Accumulators&, const Pair&, int) const {}
};
