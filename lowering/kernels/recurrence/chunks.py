"""Plans for linear attention on tensor cores: the kernels of ampere/chunks.h."""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering import ops
from fusedk.lowering.kernels.copies import aligned
from fusedk.lowering.kernels.layouts import is_vectorised
from fusedk.lowering.kernels.records import Launch, Step, supported
from fusedk.lowering.kernels.recurrence.operands import (
    dtype_of,
    four_axes,
    scale_and_eps,
    sequence_constants,
    sequence_count,
    sequence_params,
)
from fusedk.lowering.kernels.spans import count_to_choose_for
from fusedk.lowering.kernels.table import Kernel, enter, with_mma
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_CHUNK, _MOST_KEY_WIDTH = 64, 128
_FEW_TOKENS = 16  # So few take less time one by one than a second launch does.
_TOO_WIDE = "its chunks do not fit in shared memory"
# The sizes of the kernels' records, in bytes.
_BLOCK, _FACTORS = 512, 7 * 4 * _CHUNK
_TRIANGLE, _STRIP = 10 * _BLOCK, _CHUNK // 16 * _BLOCK
_GRADIENT_STAGES, _EXCHANGE = 4, 2 * _TRIANGLE + 4 * 4 * _CHUNK


class _Chunks:
    """The launches for one step, and what they share."""

    def __init__(self, step: Step, device: Device) -> None:
        self.step, self.device = step, device
        self.launches: list[Launch] = []
        self.query, self.key, self.value = (self.readable(x) for x in ("query", "key", "value"))
        batch, tokens, heads, width = step["value"].shape
        packed = step["boundaries"] is not None
        slots = (
            tokens // _CHUNK + sequence_count(step) if packed else batch * ceil_div(tokens, _CHUNK)
        )
        self.count, self.strips = slots * heads, ceil_div(width, 16)
        key_blocks = ceil_div(step["key"].shape[3], 16)
        self.head_bytes = 2 * key_blocks * _STRIP  # Of a chunk's queries and keys.
        self.kept_bytes = key_blocks * _BLOCK + _STRIP
        self.prepared = self._records(_FACTORS + (1 + step["delta"]) * _TRIANGLE)
        by_channel = step["log_decay"].ndim == 4
        self.gate_bytes = 4 * _CHUNK * (16 * key_blocks + 8 if by_channel else 1)
        self.decayed = self._records(key_blocks * (3 * _STRIP + 4 * 16)) if by_channel else None
        self._prepare()

    def readable(self, name: str) -> dict[str, Any]:
        x = self.step[name]
        return four_axes(
            x if is_vectorised(x, 8) else aligned(x, self.launches, self.step.reusable)
        )

    def _records(self, size: int) -> Tensor:
        return self.step["value"].new_empty(self.count, size, dtype=torch.uint8)  # type: ignore[no-any-return]

    def room_to_keep(self) -> Tensor:
        return self._records(self.strips * self.kept_bytes)

    def _prepare(self) -> None:
        step = self.step
        own_bytes = self.gate_bytes + _TRIANGLE + 4 * 16 * _CHUNK
        params = {
            "query": self.query,
            "key": self.key,
            **{name: four_axes(step[name]) for name in ("log_decay", "beta")},
            "prepared": self.prepared,
            "decayed": self.decayed,
        }
        self.launches.append(
            Launch(
                "ampere/prepare_chunks",
                sequence_constants(step),
                params | sequence_params(step) | scale_and_eps(step),
                self.count,
                threads=2 * _CHUNK,
                shared_bytes=self.head_bytes + self.prepared.shape[1] + own_bytes,
                auxiliary=True,
            )
        )

    def _stage_bytes(self, warps: int) -> int:
        heads = self.head_bytes if self.decayed is None else self.decayed.shape[1]
        return heads + warps * _STRIP + self.prepared.shape[1]

    def scan(
        self,
        first_state: Tensor | None,
        last_state: Tensor | None,
        output: Tensor | None = None,
        kept: Tensor | None = None,
        incoming: dict[str, Any] | None = None,
    ) -> None:
        """Add the launch that carries the state through the chunks, or back if given `incoming`."""
        step, room = self.step, self.device.architecture.most_shared_bytes
        sequences, heads = sequence_count(step), step["value"].shape[2]
        most = count_to_choose_for(sequences, self.device) * heads
        # A block has a multiprocessor to itself, and is the quicker the fewer warps it feeds.
        fitting = [n for n in (1, 2, 4) if 2 * self._stage_bytes(n) <= room]
        supported(fitting, _TOO_WIDE)
        warps = min(
            fitting,
            key=lambda n: ceil_div(most * ceil_div(self.strips, n), self.device.multiprocessors),
        )
        stages = min(room // self._stage_bytes(warps), 3)
        constants = sequence_constants(step)
        constants |= {
            "State": dtype_of(first_state),
            "Out": dtype_of(output),
            "BACKWARD": incoming is not None,
            "KEEPS": kept is not None,
            "WARPS": warps,
            "STAGES": stages,
        }
        params = {
            "query": self.query,
            "key": self.key,
            "value": incoming or self.value,
            "prepared": self.prepared,
            "decayed": self.decayed,
            "first_state": four_axes(first_state),
            "last_state": four_axes(last_state),
            "output": four_axes(output),
            "kept": kept,
        }
        self.launches.append(
            Launch(
                "ampere/scan_chunks",
                constants,
                params | sequence_params(step),
                sequences * heads * ceil_div(self.strips, warps),
                threads=128 + 32 * warps,
                shared_bytes=stages * self._stage_bytes(warps),
                auxiliary=kept is not None,
            )
        )


def _plan_forward(step: Step, device: Device) -> list[Launch]:
    chunks = _Chunks(step, device)
    chunks.scan(step["state"], step.results[1], output=step.results[0])
    return chunks.launches


def _plan_gradients(step: Step, device: Device) -> list[Launch]:
    """Plan the gradients. They rerun the forward scan, which costs less than saving its states."""
    chunks = _Chunks(step, device)
    *of_tokens, of_state = step.results
    incoming = chunks.readable("incoming")
    forward, backward = chunks.room_to_keep(), chunks.room_to_keep()
    chunks.scan(step["state"], None, kept=forward)
    chunks.scan(step["of_last_state"], of_state, kept=backward, incoming=incoming)
    names = ("of_query", "of_key", "of_value", "of_log_decay", "of_beta")
    params = {
        "query": chunks.query,
        "key": chunks.key,
        "value": chunks.value,
        "incoming": incoming,
        "log_decay": four_axes(step["log_decay"]),
        "prepared": chunks.prepared,
        "forward": forward,
        "backward": backward,
        **dict(zip(names, map(four_axes, of_tokens), strict=True)),
        **sequence_params(step),
        "scale": scale_and_eps(step)["scale"],
    }
    stages = max(
        _GRADIENT_STAGES * 2 * (_STRIP + chunks.kept_bytes), _EXCHANGE + 3 * chunks.gate_bytes
    )
    shared_bytes = chunks.head_bytes + _FACTORS + chunks.gate_bytes + stages
    supported(shared_bytes <= device.architecture.most_shared_bytes, _TOO_WIDE)
    last = Launch(
        "ampere/chunk_gradients",
        sequence_constants(step),
        params,
        chunks.count,
        threads=4 * _CHUNK,
        shared_bytes=shared_bytes,
    )
    return [*chunks.launches, last]


def _cost(step: Step, device: Device) -> float:
    key, value = step["key"], step["value"]
    supported(key.dtype == torch.bfloat16, "only bfloat16 has the range to multiply a state in")
    supported(key.shape[3] <= _MOST_KEY_WIDTH, f"the keys are over {_MOST_KEY_WIDTH} wide")
    supported(not (key.shape[3] % 8 or value.shape[3] % 8), "a width is no multiple of 8")
    supported(value.numel(), "its tensors are empty")
    is_short = step.op is ops.linear_attention and value.shape[1] <= _FEW_TOKENS
    supported(not is_short, "there are few tokens")
    return device.architecture.costs.mma_attention


enter([ops.linear_attention], Kernel(_plan_forward, _cost, with_mma, anchors=True))
enter([ops.linear_attention_gradients], Kernel(_plan_gradients, _cost, with_mma, anchors=True))
