"""Linear layers whose weights torchao has quantised, as `scaled_linear` of the weights' parts."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS, ArgumentError
from fusedk.lowering.graph.effects import note_reads_only, under_autocast
from fusedk.lowering.graph.nodes import VALUE, is_tensor, value_of
from fusedk.lowering.graph.sites import missed_sites, origin_of, site_at
from fusedk.lowering.shapes import same_layout
from fusedk.patterns.matcher import Miss, require
from fusedk.patterns.spellings import linear_operands

_CLASSES = ("Int8Tensor", "Float8Tensor")


def respell_quantised_layers(graph: fx.Graph) -> None:
    layers = graph.find_nodes(op="call_function", target=F.linear)
    plain = set(layers)
    for layer in layers:
        given = linear_operands(layer)
        kind = type(value_of(given.get("weight")))
        if kind.__module__.startswith("torchao.") and kind.__name__ in _CLASSES:
            try:
                is_input = given["weight"].op == "placeholder"
                require(
                    is_input and given["weight"].users.keys() <= plain, "its weight has other uses"
                )
                _respell(layer, given["input"], given["weight"], given.get("bias"))
            except (Miss, ArgumentError) as refusal:
                missed_sites(layer)["linear"] = site_at(layer, "linear", str(refusal))


def _parts_of(weight: Any) -> dict[str, str]:
    """The weight's attributes, by the op's names for them."""
    require(weight.act_quant_kwargs is None, "torchao quantises its activations too")
    require(getattr(weight, "act_pre_scale", None) is None, "torchao scales its activations")
    require(weight.ndim == 2 and not weight.requires_grad, "its weight is no fixed matrix")
    # With a scale for each row, torchao's layer ignores zero points.
    has_groups = weight.block_size[-1] < weight.shape[-1]
    has_zeros = has_groups and getattr(weight, "zero_point", None) is not None
    return {"weight": "qdata", "scales": "scale"} | ({"zeros": "zero_point"} if has_zeros else {})


def _respell(layer: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> None:
    result, whole = value_of(layer), value_of(weight)
    alike = all(is_tensor(n) and value_of(n).dtype == whole.dtype for n in filter(None, (x, bias)))
    is_plain = alike and whole.dtype in FLOATS and not under_autocast(layer)
    require(is_plain, "its operands have several dtypes")
    names = _parts_of(whole)
    parts: dict[str, Tensor] = {name: getattr(whole, stored) for name, stored in names.items()}
    call = ops.scaled_linear
    with result.fake_mode:
        made = call.layout(call.bind(value_of(x), None, bias=value_of(bias), **parts))
    require(same_layout(made, result), "its result is laid out otherwise")

    def part(name: str) -> fx.Node:
        inputs = layer.graph.find_nodes(op="placeholder")
        with layer.graph.inserting_after(max(inputs)):
            node = layer.graph.call_function(getattr, (weight, names[name]))
        node.meta = origin_of(layer) | {VALUE: parts[name]}
        note_reads_only(node)
        return node

    arguments = call.bind(x, None, bias=bias, **{name: part(name) for name in names})
    layer.target, layer.args, layer.kwargs = call.opaque, tuple(arguments.values()), {}
