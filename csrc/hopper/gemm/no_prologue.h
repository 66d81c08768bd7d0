// For a GEMM whose `a` is ready when it starts.
#pragma once
#include "hopper/gemm/prologue.h"

struct Prologue : IdlePrologue {
  Index unused;
};
