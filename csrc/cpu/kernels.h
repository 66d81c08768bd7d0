// Every kernel, by name. The file of each instruction set includes this in a namespace of its own,
// after it has defined LANES, REGISTERS and the conversions that vector.h declares.
#pragma once
#include "attention.h"
#include "cross_entropy.h"
#include "experts.h"
#include "gemv.h"
#include "linear_attention.h"
#include "rotary.h"
#include "slots.h"

template <class Params, void (*KERNEL)(const Params&, Worker&)>
void run_on_words(const Index* words, Worker& worker) {
  Params params;
  std::memcpy(&params, words, sizeof(params));
  KERNEL(params, worker);
}

template <class Params, void (*KERNEL)(const Params&, Worker&)>
constexpr Kernel named(const char* name, Costs costs = Costs::even) {
  return {name, sizeof(Params) / sizeof(Index), costs, run_on_words<Params, KERNEL>};
}

constexpr Kernel KERNELS[] = {
    named<AttentionParams, attention>("attention", Costs::uneven),
    named<AttentionParams, merge_attention>("merge_attention"),
    named<ChoiceParams, choose_experts>("choose_experts"),
    named<ClaimParams, claim_slots>("claim_slots"),
    named<CombineParams, combine_rows>("combine_rows"),
    named<CopyParams, copy_slots>("copy_slots"),
    named<ExpertParams, expert_rows>("expert_rows", Costs::uneven),
    named<LossParams, cross_entropy>("cross_entropy"),
    named<NormParams, norm_rows>("norm_rows"),
    named<GemvParams, few_rows>("few_rows"),
    named<RecurrenceParams, linear_attention>("linear_attention", Costs::uneven),
    named<RotaryParams, rotary>("rotary"),
    named<TopKParams, top_k>("top_k"),
    {},
};
