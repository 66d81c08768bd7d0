"""Handing what is left of a graph to AOTAutograd and Inductor.

Inductor is wrong on some ordinary programs, most of them with writes. This package steps in at
several of its stages, and only while it compiles a graph of fusedk's:

| Stage | Module | What would go wrong |
|---|---|---|
| Tracing | `wrappers` | A view is made of the wrong output, or grad mode is lost |
| Joint graph | `copies` | A copy is dropped though its source is written |
| Joint graph | `layouts` | An output, or a value that strides address, gets another layout |
| Joint graph | `spellings` | A rewrite ignores `alpha`, or a value is compared unrounded |
| Joint graph | `shared_outputs` | A view of a written input gets the strides of its new value |
| Lowering | `write_order` | A value is computed from memory that has been overwritten |
| Lowering | `shared_outputs` | Two outputs that are views of one value become copies |
| Scheduling | `write_order` | A kernel runs before a write that it needs, or reads what it writes |
| Scheduling | `allocation` | The results of several launch lists are alive at once |
| Code | `bounds_checks` | C++ that masks with a padding mask does not compile |
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor import compile_fx, config, list_mode_options
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.fx_passes import joint_graph
from torch._inductor.utils import get_donated_idxs

from fusedk.handover.allocation import late_allocation
from fusedk.handover.bounds_checks import indices_declared_before_checks
from fusedk.handover.copies import copy_what_is_overwritten, snapshot_inputs
from fusedk.handover.direct_calls import direct_calls
from fusedk.handover.embeddings import scatter_embedding_gradients
from fusedk.handover.kept_rewrites import apply_sound_rewrites
from fusedk.handover.layouts import addressed_values_kept, offsets_kept, outputs_kept_apart
from fusedk.handover.second_derivatives import refusing_second_derivatives
from fusedk.handover.shared_outputs import shared_outputs_in_order, take_views_from_inputs
from fusedk.handover.size_asserts import fewer_size_asserts
from fusedk.handover.spellings import respell_for_inductor
from fusedk.handover.training_lists import lists_in_training
from fusedk.handover.unknown_sizes import compiled_or_as_written
from fusedk.handover.wrappers import bases_of_outputs_kept, grad_mode_left_by, leaving_grad_mode
from fusedk.handover.write_order import reads_before_writes
from fusedk.lowering.passes.outer_products import spell_outer_products
from fusedk.lowering.runtime.disk_cache import sources_digest
from fusedk.options import Options
from fusedk.processors import devices_of, processors

# The mode "lite" would skip the stages at which fusedk steps in, and at which lists are lowered.
_NEEDED = {"use_joint_graph_passes": True, "use_post_grad_passes": True}


def hand_over(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    spell_outer_products(module)
    settings = {**list_mode_options(options.mode), **options.inductor}
    rewrites = settings.get("pattern_matcher", config.pattern_matcher)
    # Inductor's key sees neither of the last two: `pattern_matcher` is switched off below.
    tag = f"{cache_tag(options)} {rewrites} {processors(devices_of(module))}"
    grad_mode = grad_mode_left_by(module)

    def compile_inner(part: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        """A backward graph gets here at the first backward pass, long after `hand_over`."""
        if rewrites and kwargs.get("is_backward"):
            scatter_embedding_gradients(part)
        copy_what_is_overwritten(part)
        # Inductor's key leaves out which saved tensors the code is free to overwrite.
        donated = get_donated_idxs() if kwargs.get("is_backward") else None
        with (
            _naming_the_way_without_a_compiler(),
            _tagged(f"{tag} {donated}"),
            offsets_kept(),
            reads_before_writes(),
            shared_outputs_in_order(),
            late_allocation(),
            fewer_size_asserts(),
            direct_calls(),
            indices_declared_before_checks(),
            lists_in_training(part, options),
        ):
            compile_part = partial(compile_fx.compile_fx_inner, part, *args, **kwargs)
            return compiled_or_as_written(part, compile_part, boxed=True)

    # Of Inductor's rewrites of the joint graph, only the sound ones run. The later ones, such as
    # online softmax, stay on, and only the inner compiler runs them.
    inner = config.patch(pattern_matcher=rewrites)(compile_inner)
    patches = settings | _NEEDED | {"pattern_matcher": False}
    with (
        _naming_the_way_without_a_compiler(),
        _tagged(tag),
        bases_of_outputs_kept(),
        patch.object(compile_fx, "joint_graph_passes", partial(_joint_passes, rewrites)),
        # It takes a second to prepare those that are off. A torch without it loses only that.
        patch.object(joint_graph, "lazy_init", create=True),
    ):
        compile_all = partial(
            compile_fx.compile_fx, module, inputs, inner_compile=inner, config_patches=patches
        )
        compiled = compiled_or_as_written(module, compile_all)
    return leaving_grad_mode(refusing_second_derivatives(compiled, module), grad_mode)


def _joint_passes(
    rewrites: bool, module: fx.GraphModule, *args: Any, **kwargs: Any
) -> fx.GraphModule:
    take_views_from_inputs(module.graph)
    with offsets_kept(), outputs_kept_apart(module.graph), addressed_values_kept(module.graph):
        joint_graph.joint_graph_passes(module, *args, **kwargs)
        if rewrites:
            apply_sound_rewrites(module.graph)
    snapshot_inputs(module.graph)
    respell_for_inductor(module.graph)
    module.recompile()
    return module


@contextmanager
def _naming_the_way_without_a_compiler() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(getattr(error, "inner_exception", error), InvalidCxxCompiler):
            lack = "Inductor found no working C++ compiler. Install one, or name it in CXX."
        elif "Failed to find C compiler" in str(error):
            lack = "Triton found no C compiler. Install one, or name it in CC."
        else:
            raise
        way = 'With options={"remainder": "aten"}, fusedk runs without one.'
        raise RuntimeError(f"{lack} {way}") from error


def _tagged(tag: str) -> AbstractContextManager[None]:
    return torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined, no-any-return]


def cache_tag(options: Options) -> str:
    """Torch's caches see the graph, but not the gradient formulas behind our ops."""
    sources = sources_digest("fusedk", "fusedk.patterns", "fusedk.lowering")
    return f"{torch.compiler.config.cache_key_tag} fusedk {sources} {options}"
