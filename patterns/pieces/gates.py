"""What stands between an expert's two layers: an activation, or a gate that may be clamped."""

from collections.abc import Callable
from typing import Any

from fusedk.lowering.graph.nodes import aten
from fusedk.lowering.shapes import same
from fusedk.patterns.language import Pattern, call, number, one_of, tensor
from fusedk.patterns.matcher import require
from fusedk.patterns.spellings import activated, channels, specialised, square

_TENSORS = ("weight", "bias", "scales")


def _gate(gate: Pattern, up: Pattern) -> Pattern:
    limit = number("gate_limit")
    gate = (
        call(aten.clamp.default, gate, None, limit)
        | call(aten.clamp_max.default, gate, limit)
        | gate
    )
    up = call(aten.clamp.default, up, number("lowest"), number("limit")) | up
    return activated(gate) * (up + number("up_offset") | up)


def first_layers(layer: Callable[[str], Pattern]) -> Pattern:
    """What the down projection is given. `layer(name)` captures a layer's weight and bias."""
    up = layer("up")
    return one_of(
        _gate(channels(up.named("packed"), "gate_part"), channels(tensor("packed"), "up_part")),
        _gate(layer("gate"), up),
        activated(up),
        square(call(aten.relu.default, up)).meaning("activation", "relu_squared"),
    )


def gate_arguments(found: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `ops.experts` for the captures of `first_layers`."""
    names = [f"{layer}_{kind}" for layer in ("up", "gate") for kind in _TENSORS]
    arguments = {name: found.get(name) for name in (*names, "activation")}
    limits = [
        specialised(found[name]) for name in ("limit", "gate_limit", "lowest") if name in found
    ]
    alike = len(limits) == 3 and limits[0] == limits[1] == -limits[2]
    require(alike or not limits, "the gate and the up projection are not clamped at one limit")
    arguments["limit"] = limits[0] if limits else None
    arguments["up_offset"] = specialised(found.get("up_offset", 0))
    return arguments | (_packing(found) if "packed" in found else {})


def _packing(found: dict[str, Any]) -> dict[str, Any]:
    gate, up, rows = found["gate_part"], found["up_part"], found["up_weight"].shape[1]
    half = gate.count
    if same(2 * half, rows) and gate.are(0, half) and up.are(half, half):
        return {"gate": "halves"}
    if same(2 * half, rows) and gate.are(0, half, 2) and up.are(1, half, 2):
        return {"gate": "interleaved"}
    return {
        f"{name}_{kind}": part.of(packed.transpose(0, 1)).transpose(0, 1)
        for name, part in (("gate", gate), ("up", up))
        for kind in _TENSORS
        if (packed := found.get(f"up_{kind}")) is not None
    }
