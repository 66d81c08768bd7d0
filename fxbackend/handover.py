"""Handing what is left of a graph to AOTAutograd and Inductor."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.fx_passes import joint_graph
from torch._inductor.virtualized import V

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.kernels.dispatch import RUN
from fusedk.lowering.passes.outer_products import spell_outer_products
from fusedk.lowering.runtime.disk_cache import sources_digest
from fusedk.options import Options

_assert_sizes = PythonWrapperCodegen.codegen_input_size_asserts


def hand_over(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    spell_outer_products(module)
    # Inductor's rewrites before autograd mistake near misses of attention for attention. Those
    # after it, such as online softmax, are sound, and only the inner compiler runs them.
    patches = {**list_mode_options(options.mode), "pattern_matcher": False}
    inner = config.patch(pattern_matcher=config.pattern_matcher)(_compile_inner)
    with (
        torch.compiler.config.patch(cache_key_tag=cache_tag(options)),  # type: ignore[attr-defined]
        patch.object(joint_graph, "lazy_init"),  # It takes a second to prepare those that are off.
    ):
        compiled: Any = compile_fx(module, inputs, inner_compile=inner, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


def _compile_inner(*args: Any, **kwargs: Any) -> Any:
    with patch.object(PythonWrapperCodegen, "codegen_input_size_asserts", _assert_other_sizes):
        return compile_fx_inner(*args, **kwargs)


def _assert_other_sizes(wrapper: PythonWrapperCodegen) -> None:
    """A launch list reads its tensors' sizes itself, far quicker than Inductor asserts them."""
    inputs = V.graph.graph.find_nodes(op="placeholder")
    surveyed = {node.target for node in inputs if _only_lists_use(node)}
    others = {name: x for name, x in wrapper.get_graph_inputs().items() if name not in surveyed}
    with patch.object(wrapper, "get_graph_inputs", lambda: others):
        _assert_sizes(wrapper)


def _only_lists_use(node: fx.Node) -> bool:
    """An input that is written is also copied onto itself, which Inductor turns into nothing."""
    self_copy = (aten.copy_.default, (node, node))
    return {user.target for user in node.users if (user.target, user.args) != self_copy} == {RUN}


def cache_tag(options: Options) -> str:
    """Torch's caches see the graph, but not the formulas behind our ops."""
    sources = sources_digest("fusedk", "fusedk.patterns", "fusedk.lowering")
    return f"{torch.compiler.config.cache_key_tag} fusedk {sources} {options}"
