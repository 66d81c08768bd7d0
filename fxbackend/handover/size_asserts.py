"""A launch list reads its tensors' sizes itself, far quicker than Inductor asserts them."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch import fx
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.regions.dispatch import RUN

_HOOKS = ("codegen_input_size_asserts", "get_graph_inputs")


@contextmanager
def fewer_size_asserts() -> Iterator[None]:
    """Within this, Inductor does not assert the sizes of inputs that only launch lists use.

    That only saves time, so it is skipped on a torch that lacks the hooks.
    """
    if not all(hasattr(PythonWrapperCodegen, name) for name in _HOOKS):
        yield
        return
    assert_sizes = PythonWrapperCodegen.codegen_input_size_asserts

    def assert_other_sizes(wrapper: PythonWrapperCodegen) -> None:
        inputs = V.graph.graph.find_nodes(op="placeholder")
        keyed = {node.target for node in inputs if _only_lists_use(node)}
        others = {name: x for name, x in wrapper.get_graph_inputs().items() if name not in keyed}
        with patch.object(wrapper, "get_graph_inputs", lambda: others):
            assert_sizes(wrapper)

    with patch.object(PythonWrapperCodegen, "codegen_input_size_asserts", assert_other_sizes):
        yield


def _only_lists_use(node: fx.Node) -> bool:
    """An input that is written is also copied onto itself, which Inductor turns into nothing."""
    self_copy = (aten.copy_.default, (node, node))
    users = (user for user in node.users if user.op != "output")  # Saved for a backward pass.
    return {user.target for user in users if (user.target, user.args) != self_copy} == {RUN}
