"""Continuous batching, as in `generate_batch`, on fusedk's paged attention."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers as hf
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from fusedk.compiled_methods import (
    Compiler,
    is_replaced_by_another,
    replace_method,
    running_forward,
)
from fusedk.generation.packed import Packing, attend, padded_range
from fusedk.libraries.transformers.checks import (
    TOLERANCE_BY_BYTES,
    UnsuitedError,
    require,
    setting_of,
)
from fusedk.lowering.torch_internals import mark_varying
from fusedk.progress import shown_if_slow
from fusedk.remarks import remark

_NAME = "paged|fusedk"  # With any name but its own two, transformers builds no mask.
_REPLACED = ("sdpa", "eager", "paged|sdpa", "paged|eager")
_OTHER_FEATURES = ("sliding_window", "softcap", "s_aux", "position_bias")
# So small that a prompt is cut, and that prompts and steps share a batch.
_TRIAL_CACHE = {"num_blocks": 16, "block_size": 8, "max_batch_tokens": 8}
_TRIAL_LENGTHS, _TRIAL_STEPS = (3, 13), 4


def speed_up_batching(model: Any, compiler: Compiler) -> None:
    start = "init_continuous_batching"
    if not hasattr(type(model), start) or is_replaced_by_another(model, start):
        return
    batching, compiled_forward = _Batching(compiler), model.forward.__func__

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "write_index" in kwargs and self.config._attn_implementation == _NAME:
            return batching.forward(self, **kwargs)
        return compiled_forward(self, *args, **kwargs)

    replace_method(model, "forward", forward)
    replace_method(
        model, start, lambda self, /, *args, **kwargs: batching.manager(self, args, kwargs)
    )


class _Batching:
    """It serves a model and its deep copies, and keeps none of them alive."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiled = compiler.without_cuda_graphs()(_logits)
        self._verdicts: WeakKeyDictionary[nn.Module, dict[Any, str | None]] = WeakKeyDictionary()
        self._on_trial: set[int] = set()
        self._traced: set[bool] = set()

    def manager(self, model: Any, args: Any, kwargs: Any) -> Any:
        def stock() -> Any:
            return type(model).init_continuous_batching(model, *args, **kwargs)

        try:
            if id(model) not in self._on_trial:
                self._examine(model)
            return _manager_with_our_attention(model, stock)
        except UnsuitedError as reason:
            remark(f"continuous batching ran its stock attention: {reason}")
            return stock()

    def _examine(self, model: Any) -> None:
        attention = model.config._attn_implementation
        require(attention in _REPLACED, f"its attention is {attention}")
        verdicts, setting = self._verdicts.setdefault(model, {}), setting_of(model)
        if setting not in verdicts:
            self._on_trial.add(id(model))
            try:
                verdicts[setting] = _fault_in_trial(model)
            finally:
                self._on_trial.remove(id(model))
        require(verdicts[setting] is None, str(verdicts[setting]))

    def forward(self, model: Any, cache: Any, **given: Any) -> Any:
        (written,), (read,), ids = given["write_index"], given["read_index"], given["input_ids"]
        ends = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        packing = Packing.of(*ends, written, read if len(read) else written)
        tokens, wanted = padded_range(ids.shape[1], ids.device), given["logits_to_keep"]
        ids, places = (mark_varying(x[:, tokens].long(), 1) for x in (ids, given["position_ids"]))
        kept = mark_varying(wanted[padded_range(len(wanted), ids.device)].long(), 0)
        pairs = zip(cache.key_cache, cache.value_cache, strict=True)
        caches = [tuple(mark_varying(x.detach(), 0) for x in pair) for pair in pairs]
        run = _logits if id(model) in self._on_trial else self._compiled
        with running_forward("eager"), self._progress(model, packing):
            logits = run(model, ids, places, kept, caches, packing)
        return CausalLMOutput(logits=logits[:, : len(wanted)])

    def _progress(self, model: Any, packing: Packing) -> Any:
        kind = packing.prompts is None  # Each has a graph of its own.
        if kind in self._traced or id(model) in self._on_trial:
            return nullcontext()
        self._traced.add(kind)
        return shown_if_slow(f"fusedk is tracing {type(model).__name__}")


def _manager_with_our_attention(model: Any, stock: Callable[[], Any]) -> Any:
    config = model.config
    attention, kinds = config._attn_implementation, getattr(config, "layer_types", None)
    has_window = getattr(config, "sliding_window", None) is not None
    is_full = set(kinds) == {"full_attention"} if kinds else not has_window
    require(is_full, "some of its layers have a window, or are not attention")
    hf.AttentionInterface.register(_NAME, _attention)
    model.set_attn_implementation(_NAME)
    try:
        manager = stock()
        settings = manager.continuous_batching_config
        compiles = settings.varlen_compile_config or settings.decode_compile_config
        require(
            not (compiles or any(settings.cuda_graph_booleans)), "it compiles or captures the step"
        )
    except BaseException:
        model.set_attn_implementation(attention)
        raise
    manager._original_attn_impl = attention  # It sets that again when it stops.
    return manager


def _logits(
    model: Any, ids: Tensor, positions: Tensor, kept: Tensor, caches: Any, packing: Packing
) -> Any:
    given = {"use_cache": False, "logits_to_keep": kept, "fusedk_paging": (caches, packing)}
    return model(input_ids=ids, position_ids=positions, **given).logits


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **given: Any
) -> tuple[Tensor, None]:
    if mask is not None or any(given.get(name) is not None for name in _OTHER_FEATURES):
        raise ValueError(f"{_NAME} takes plain causal attention only")
    caches, packing = given["fusedk_paging"]
    heads = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return attend(heads, caches[module.layer_idx], packing, given.get("scaling"))[None], None


@torch.no_grad()
def _fault_in_trial(model: Any) -> str | None:
    """Why a few tokens, in eager PyTorch, are not as likely as the plain model finds them."""
    attention, vocabulary = (
        model.config._attn_implementation,
        model.config.get_text_config().vocab_size,
    )
    prompts = [[(7 + 11 * i + n) % vocabulary for i in range(n)] for n in _TRIAL_LENGTHS]
    try:
        search = hf.GenerationConfig(max_new_tokens=_TRIAL_STEPS, do_sample=False, eos_token_id=-1)
        settings = hf.ContinuousBatchingConfig(**_TRIAL_CACHE, return_logprobs=True)
        with running_forward("eager"):
            outputs = model.generate_batch(prompts, search, settings)
            require(
                model.config._attn_implementation == attention, "its attention was not set back"
            )
            model.set_attn_implementation(attention.removeprefix("paged|"))
            require(len(outputs) == len(prompts), "a trial failed")
            for output in outputs.values():
                _check_likelihoods(model, output)
    except torch.OutOfMemoryError:
        raise
    except UnsuitedError as reason:
        return str(reason)
    except Exception as error:
        return f"a trial raised {type(error).__name__}: {error}"
    finally:
        model.set_attn_implementation(attention)
    return None


def _check_likelihoods(model: Any, output: Any) -> None:
    require(len(output.generated_tokens) == _TRIAL_STEPS, f"a trial failed: {output.error}")
    ids = torch.tensor([[*output.prompt_ids, *output.generated_tokens]], device=model.device)
    logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -_TRIAL_STEPS:]
    wanted = logits.float().log_softmax(-1).gather(1, ids[:, -_TRIAL_STEPS:].T)[:, 0].cpu()
    error = (torch.tensor(output.logprobs, device="cpu") - wanted).abs().max()
    tolerance = 2 * TOLERANCE_BY_BYTES[min(4, logits.itemsize)] * float(logits.float().std())
    require(error <= tolerance, "its logits differ with fusedk's paged attention")
