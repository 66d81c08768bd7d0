"""Mending what AOTAutograd's wrappers get wrong around a compiled graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch._aot_autograd import input_output_analysis, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta

_OF_INPUTS = (OutputType.alias_of_input, OutputType.is_input)


@contextmanager
def bases_of_outputs_kept() -> Iterator[None]:
    """Within this, an output that is a view of another is made again from the right one.

    Where written inputs overlap, they are merged and numbered anew. Up to torch 2.13, the number of
    such an output's base is then changed too, as though it were an input's.
    """
    with patch.object(runtime_wrappers, "create_synthetic_base_metadata", _with_inputs_merged):
        yield


def _with_inputs_merged(facts: ViewAndMutationMeta, *args: Any) -> Any:
    outputs = facts.output_info
    others = {i: x for i, x in enumerate(outputs) if x.output_type not in _OF_INPUTS}
    hidden = [replace(x, base_idx=None) if i in others else x for i, x in enumerate(outputs)]
    with patch.object(facts, "output_info", hidden):
        merged, *rest = input_output_analysis.create_synthetic_base_metadata(facts, *args)
    for index, output in others.items():
        merged.output_info[index] = output
    return merged, *rest


def grad_mode_left_by(module: fx.GraphModule) -> bool | None:
    """The mode that the graph leaves, if that is not the one that it finds."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    last = bool(switches[-1].args[0]) if switches else torch.is_grad_enabled()
    return None if last == torch.is_grad_enabled() else last


def leaving_grad_mode(compiled: Callable[..., Any], enabled: bool | None) -> Callable[..., Any]:
    """Torch 2.11 forgets the switch if no result needs a gradient."""
    if enabled is None:
        return compiled

    def call(*args: Any) -> Any:
        outputs = compiled(*args)
        torch.set_grad_enabled(enabled)
        return outputs

    return call
