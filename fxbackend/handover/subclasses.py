"""Handing over the parts of torchao's weights, where the graph reads only those.

On every call Dynamo would take each weight apart twice to guard it, and AOTAutograd once more. That
takes the host longer than a decode step takes the GPU.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from operator import attrgetter
from typing import Any

from torch import fx
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import TracingContext
from torch.utils._ordered_set import OrderedSet

from fusedk.buckets import Compiler
from fusedk.patterns.quantised_tensors import is_torchaos

# Weights that are quantised alike share a test, which then stays in the processor's cache.
_TESTS: list[tuple[Any, Callable[[Any], bool]]] = []


def compile_with_parts(
    module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    given = module.graph.find_nodes(op="placeholder")
    wholes = {place: node for place, node in enumerate(given) if _is_only_taken_apart(node)}
    if not wholes or TracingContext.try_get() is None:
        return compiler(module, inputs)
    _guard_by_attributes({node._dynamo_source for node in wholes.values()})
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
    is_simple = len(set(names)) == len(node.users) > 0
    return is_simple and is_torchaos(node) and hasattr(node, "_dynamo_source")


def _guard_by_attributes(sources: set[Any]) -> None:
    def flattens(guard: Any) -> bool:
        source = guard.originating_source
        if isinstance(source, SubclassAttrListSource):
            return source.base in sources
        return source in sources and guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH

    guards = TracingContext.get().guards_context.dynamo_guards
    guards.inner = OrderedSet(guard for guard in guards if not flattens(guard))
    for source in sources:
        guards.add(source.make_guard(_same_attributes))


def _same_attributes(builder: Any, guard: Any) -> None:
    """The parts that it has are guarded as tensors."""
    weight = builder.get(guard)
    present, settings = weight.__tensor_flatten__()
    absent = (x for x in getattr(weight, "optional_tensor_data_names", ()) if x not in present)
    names = [name for name in (*settings, *absent) if name in vars(weight)]
    kind, read = type(weight), attrgetter(*names)
    wanted = deepcopy(read(weight))
    if not (found := [test for key, test in _TESTS if key == (kind, names, wanted)]):
        found = [lambda x: type(x) is kind and read(x) == wanted]
        _TESTS.append(((kind, names, wanted), found[0]))
    reason = f"{guard.name} is quantised in the same way"
    builder.get_guard_manager(guard).add_lambda_guard(found[0], [reason], guard.user_stack)
