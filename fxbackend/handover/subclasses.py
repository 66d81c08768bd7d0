"""Handing over the parts of torchao's weights, where the graph reads only those.

On every call Dynamo would take each weight apart twice to guard it, and AOTAutograd once more. That
takes the host longer than a decode step takes the GPU.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx
from torch._C._dynamo.guards import dict_version
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._ordered_set import OrderedSet

from fusedk.buckets import Compiler
from fusedk.lowering.graph.nodes import value_of
from fusedk.lowering.regions.program import layout_key
from fusedk.patterns.quantised_tensors import is_torchaos


@dataclass
class _Test:
    """Whether a weight's `__dict__` has these settings, and parts with these layouts."""

    names: list[str]
    settings: Any
    parts: list[str]
    layouts: bytes

    @staticmethod
    def of(weight: Any) -> "_Test":
        own, (parts, settings) = vars(weight), weight.__tensor_flatten__()
        absent = (x for x in getattr(weight, "optional_tensor_data_names", ()) if x not in parts)
        names = [name for name in (*settings, *absent) if name in own]
        layouts = layout_key([own[name] for name in parts])[0]
        return _Test(names, deepcopy([*map(own.get, names)]), parts, layouts)

    def passes(self, own: dict[str, Any]) -> bool:
        are_alike = [*map(own.get, self.names)] == self.settings
        return are_alike and layout_key([*map(own.__getitem__, self.parts)])[0] == self.layouts


def compile_with_parts(
    module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    given = module.graph.find_nodes(op="placeholder")
    wholes = {place: node for place, node in enumerate(given) if _is_only_taken_apart(node)}
    if not wholes or TracingContext.try_get() is None:
        return compiler(module, inputs)
    _guard_by_attributes({node._dynamo_source: inputs[i] for i, node in wholes.items()})
    others = [place for place in range(len(given)) if place not in wholes]
    readers = [(place, reader) for place, whole in wholes.items() for reader in whole.users]
    parts = [(place, str(reader.args[1])) for place, reader in readers]
    # Dynamo goes on to read the inputs of its own graph.
    module.graph = _with_inputs(module.graph, [given[i] for i in others] + [x for _, x in readers])

    def taken_apart(args: Sequence[Any]) -> list[Any]:
        return [args[i] for i in others] + [getattr(args[i], name) for i, name in parts]

    compiled = compiler(module, taken_apart(inputs))
    return lambda *args: compiled(*taken_apart(args))


def _with_inputs(graph: fx.Graph, inputs: Sequence[Any]) -> fx.Graph:
    """A copy whose inputs are these of its own inputs, and these parts of the others."""
    copy, made = fx.Graph(), {}
    for node in inputs:
        made[node] = new = copy.placeholder(node.name)
        new.meta, whole = dict(node.meta), node.args[0] if node.target is getattr else None
        if whole is not None:  # The weight's notes say that its address is static.
            new.meta["tensor_dict"] = whole.meta.get("tensor_dict", {})
        source = AttrSource(whole._dynamo_source, node.args[1]) if whole else node._dynamo_source
        new._dynamo_source = source
    for node in graph.nodes:
        if node.op != "placeholder" and node not in made:
            made[node] = copy.node_copy(node, made.__getitem__)
    return copy


def _is_only_taken_apart(node: fx.Node) -> bool:
    names = [user.args[1] for user in node.users if user.target is getattr]
    is_simple = len(set(names)) == len(node.users) > 0 and not has_free_symbols(
        [value_of(node), *value_of([*node.users])]
    )
    return is_simple and is_torchaos(node) and hasattr(node, "_dynamo_source")


def _guard_by_attributes(weights: dict[Any, Any]) -> None:
    """One guard for each of the weights, which are given by source, replaces a dozen."""
    tests = {source: _Test.of(weight) for source, weight in weights.items()}

    def is_replaced(guard: Any) -> bool:
        source = guard.originating_source
        if isinstance(source, SubclassAttrListSource):
            return source.base in weights
        if isinstance(source, AttrSource) and source.base in weights:
            return source.member in tests[source.base].parts
        return source in weights and guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH

    guards = TracingContext.get().guards_context.dynamo_guards
    guards.inner = OrderedSet(guard for guard in guards if not is_replaced(guard))
    for source, test in tests.items():
        # Dynamo skips the guards of a parameter that is still in place, unless one looks inside.
        inside = AttrSource(source, "__dict__")
        guards.add(inside.make_guard(partial(_add_test, test=test)))


def _add_test(builder: Any, guard: Any, test: _Test) -> None:
    last_passed = None

    def passes(own: dict[str, Any]) -> bool:
        """As Dynamo does for parameters, it trusts a dictionary that has not been written since."""
        nonlocal last_passed
        if (version := dict_version(own)) != last_passed and not test.passes(own):
            return False
        last_passed = version
        return True

    reason = f"{guard.name} is quantised in the same way"
    builder.get_guard_manager(guard).add_lambda_guard(passes, [reason], guard.user_stack)
