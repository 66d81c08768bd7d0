"""The forward and backward graphs of a training step as Inductor would get them, for a report."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._functorch import config as autograd_config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext
from torch._inductor import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from fusedk.handover import hand_over
from fusedk.handover.subclasses import compile_with_parts
from fusedk.lowering.graph.nodes import VALUE, graphs_in, value_of
from fusedk.lowering.passes.join import LISTED
from fusedk.lowering.regions.dispatch import RUN
from fusedk.options import Options


def rehearse(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> tuple[fx.GraphModule, fx.GraphModule | None]:
    """Both passes with their launch lists. No code is generated, and the module stays as it is."""
    parts: dict[bool, fx.GraphModule] = {}

    def up_to_lowering(part: fx.GraphModule, given: Sequence[Any], **facts: Any) -> Any:
        view_to_reshape(part)
        with torch.no_grad():
            fake_mode = compile_fx.fake_tensor_prop(part, given)
        with V.set_fake_mode(fake_mode):
            compile_fx._recursive_post_grad_passes(part, facts.get("is_inference", False))
        for node in (node for body in graphs_in(part) for node in body.graph.nodes):
            node.meta[VALUE] = node.meta.get("val")
        parts[facts.get("is_backward", False)] = part
        return make_boxed_func(part.forward)

    def compiler(whole: fx.GraphModule, given: Sequence[Any]) -> Callable[..., Any]:
        return hand_over(whole, given, options)

    copy = _copy_of(module)
    with (
        patch.object(compile_fx, "compile_fx_inner", up_to_lowering),
        autograd_config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
    ):
        compile_with_parts(copy, _off_meta(copy, inputs), compiler)
    _restore_notes(module.graph, parts[False].graph)
    return parts[False], parts.get(True)


def _restore_notes(before: fx.Graph, after: fx.Graph) -> None:
    """Tracing drops what was noted on the lists of ops that need no gradient."""
    earlier = sorted(before.find_nodes(op="call_function", target=RUN))
    for run in sorted(after.find_nodes(op="call_function", target=RUN)):
        if LISTED not in run.meta:
            program = run.args[0] if run.args else run.kwargs["program"]
            earlier.remove(twin := next(x for x in earlier if x.args[0] == program))
            run.meta = twin.meta | run.meta


def _off_meta(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Move the graph from `meta` to fake CPU tensors, since Inductor's passes skip the former."""

    def on_cpu(x: Any) -> Any:
        return torch.device("cpu") if x in ("meta", torch.device("meta")) else x

    def faked(given: Any, traced: Tensor) -> Any:
        if not (isinstance(given, Tensor) and given.is_meta):
            return given
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            x = torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device="cpu")
            return x.requires_grad_(traced.requires_grad)

    for body in graphs_in(module):
        for node in body.graph.nodes:
            node.args, node.kwargs = tree_map_only(
                (str, torch.device), on_cpu, (node.args, node.kwargs)
            )
        body.recompile()
    traced = value_of(list(module.graph.find_nodes(op="placeholder")))
    return list(map(faked, inputs, traced))


def _copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With Dynamo's notes on its inputs. Which of them are weights decides what is saved."""
    copy = fx.GraphModule(module, deepcopy(module.graph))
    vars(copy).update({name: x for name, x in vars(module).items() if name not in vars(copy)})
    copy.meta = dict(module.meta)
    for name, body in module.named_children():
        if isinstance(body, fx.GraphModule):
            setattr(copy, name, _copy_of(body))
    pairs = (x.graph.find_nodes(op="placeholder") for x in (module, copy))
    for node, twin in zip(*pairs, strict=True):
        if hasattr(node, "_dynamo_source"):
            twin._dynamo_source = node._dynamo_source
    return copy
