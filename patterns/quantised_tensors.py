"""The linear layers of torchao and bitsandbytes, as `scaled_linear` of their weights' parts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusedk.lowering import ops
from fusedk.lowering.checks import FLOATS, ArgumentError
from fusedk.lowering.graph.effects import erase_unused, note_reads_only, under_autocast
from fusedk.lowering.graph.nodes import VALUE, is_tensor, named_arguments, value_of
from fusedk.lowering.graph.sites import missed_sites, origin_of, site_at
from fusedk.lowering.graph.sizes import Inexpressible, Sizes
from fusedk.lowering.shapes import same_layout
from fusedk.lowering.torch_internals import is_erased
from fusedk.patterns import torchao_layers
from fusedk.patterns.matcher import Miss, require
from fusedk.patterns.recorder import adopt, emit, record
from fusedk.patterns.spellings import linear_operands

_BITSANDBYTES = "bitsandbytes.gemm_4bit.default"


def respell_quantised_layers(graph: fx.Graph) -> None:
    sizes, last_input = Sizes(graph), max(graph.find_nodes(op="placeholder"), default=None)
    for layer in [node for node in graph.nodes if node.op == "call_function"]:
        try:
            if str(layer.target) == _BITSANDBYTES:
                given = value_of(named_arguments(layer))
                _replace(layer, partial(_four_bit_layer, **given), layer.all_input_nodes, sizes)
            elif layer.target is F.linear and is_torchaos(linear_operands(layer).get("weight")):
                assert last_input
                _respell_torchao(layer, last_input, sizes)
        except (Miss, ArgumentError, Inexpressible) as refusal:
            missed_sites(layer)["linear"] = site_at(layer, "linear", str(refusal))


def _replace(
    layer: fx.Node, build: Callable[[], Tensor], operands: list[fx.Node], sizes: Sizes
) -> None:
    old = value_of(layer)
    require(is_tensor(layer), "its result is a tensor subclass")
    new, calls = record(build, old.fake_mode)
    require(same_layout(new, old), "its result is laid out otherwise")
    added = emit(calls, operands, layer, sizes)
    adopt(added, added[-1], old)
    layer.replace_all_uses_with(added[-1])
    layer.graph.erase_node(layer)
    erase_unused(added[:-1])


def _four_bit_layer(**given: Any) -> Tensor:
    x, (outputs, depth), block = given["A"], map(int, given["shapeB"]), int(given["blocksize"])
    require(depth % block == 0, "its blocks run on from one row into the next")
    require(given["B"].is_contiguous(), "its weight is strided")
    stored = given["B"] if given["B"].dtype == torch.uint8 else given["B"].view(torch.uint8)
    scales, coding = given["absmax"], {"packing": given["quant_type"]}
    if given["absmax_8bit"] is not None:
        names = {
            "outer_scales": "absmax",
            "scale_codes": "absmax_code",
            "scale_offset": "absmax_offset",
        }
        scales, coding = given["absmax_8bit"], coding | {n: given[x] for n, x in names.items()}
    parts = stored.view(outputs, depth // 2), scales.view(outputs, depth // block)
    return ops.scaled_linear(x, None, *parts, given["bias"], **coding)


def is_torchaos(weight: fx.Node | None) -> bool:
    return type(value_of(weight)).__module__.startswith("torchao.")


def _respell_torchao(layer: fx.Node, last_input: fx.Node, sizes: Sizes) -> None:
    given = linear_operands(layer)
    weight = given.pop("weight")
    whole, kind = value_of(weight), type(value_of(weight)).__name__
    require(kind in torchao_layers.LAYERS, f"fusedk does not read torchao's {kind}")
    is_only_read = all(user.target in (F.linear, getattr) for user in weight.users)
    require(weight.op == "placeholder" and is_only_read, "its weight has other uses")
    require(whole.ndim == 2 and not whole.requires_grad, "its weight is no fixed matrix")
    alike = all(is_tensor(x) and value_of(x).dtype == whole.dtype for x in given.values())
    is_plain = alike and whole.dtype in FLOATS and not under_autocast(layer)
    require(is_plain, "its operands have several dtypes")
    is_dynamic = getattr(whole, "act_quant_kwargs", None) is not None
    require(not (is_dynamic and value_of(layer).requires_grad), "a gradient meets its rounding")

    parts = []
    for name in whole.__tensor_flatten__()[0]:
        with layer.graph.inserting_after(last_input):
            parts.append(part := layer.graph.call_function(getattr, (weight, name)))
        part.meta = origin_of(layer) | {VALUE: getattr(whole, name)}
        note_reads_only(part)
    x, bias = value_of(given["input"]), value_of(given.get("bias"))
    try:
        build = partial(torchao_layers.LAYERS[kind], x, whole, bias)
        _replace(layer, build, [*given.values(), *parts], sizes)
    finally:
        for part in (part for part in parts if not (part.users or is_erased(part))):
            last_input.graph.erase_node(part)
