"""A linear layer of a GPTQ or an AWQ checkpoint, which runs on `scaled_linear`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedk.libraries.narrow_layer import narrow_linear
from fusedk.lowering.checks import expect
from fusedk.lowering.ops.narrow_weights import NarrowWeight, unpacked
from fusedk.lowering.shapes import ceil_div

_AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # Of a word's nibbles.


@dataclass(frozen=True)
class Scheme:
    is_awq: bool
    bits: int
    group_size: int  # Or -1, for whole rows.
    zero_offset: int  # The first GPTQ format stores each zero point less one.

    @staticmethod
    def of(config: Mapping[str, Any]) -> "Scheme":
        method, bits = config.get("quant_method"), config.get("bits")
        expect(method in ("gptq", "awq"), f"the checkpoint's method is {method}, not gptq or awq")
        is_awq = method == "awq"
        names = ("version", "format") if is_awq else ("checkpoint_format", "format")
        forms = ("gemm",) if is_awq else ("gptq", "gptq_v2")
        form = str(config.get(names[0]) or config.get(names[1]) or forms[0]).lower()
        expect(form in forms, f"the checkpoint's format is {form}, not {' or '.join(forms)}")
        expect(
            bits == 4 or (bits == 8 and not is_awq), f"fusedk does not read {method} of {bits} bits"
        )
        expect(not config.get("dynamic"), "the checkpoint's layers have schemes of their own")
        size = config.get("group_size", 128)
        expect(
            size == -1 or (size > 0 and size.bit_count() == 1),
            f"groups of {size} are no power of two",
        )
        return Scheme(is_awq, int(config["bits"]), size, int(form == "gptq"))

    @property
    def packing(self) -> str:
        return "nibbles" if self.bits == 4 else "bytes"

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        in_word = 32 // self.bits
        groups = 1 if self.group_size == -1 else ceil_div(inputs, self.group_size)
        shapes = {"qzeros": (groups, outputs // in_word), "scales": (groups, outputs)}
        if self.is_awq:
            return {**shapes, "qweight": (inputs, outputs // in_word)}
        return {**shapes, "qweight": (inputs // in_word, outputs), "g_idx": (inputs,)}

    def unpack(self, words: Tensor) -> Tensor:
        """Along the last axis, in the order of the outputs or inputs."""
        numbers = unpacked(words, self.packing)
        if self.is_awq:
            places = [_AWQ_COLUMNS.index(column) for column in range(8)]
            numbers = numbers.view(len(words), -1, 8)[..., places].flatten(1)
        return numbers

    def pack(self, numbers: Tensor, for_awq: bool = False) -> Tensor:
        by_word = numbers.reshape(len(numbers), -1, 32 // self.bits)
        shifts = torch.arange(0, 32, self.bits, dtype=torch.int32, device=numbers.device)
        return ((by_word[..., _AWQ_COLUMNS] if for_awq else by_word) << shifts).sum(
            -1, dtype=torch.int32
        )


class PackedLinear(nn.Module):
    """Its `state_dict` is the checkpoint's. It holds the weight by rows, in whole groups."""

    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    rows: Tensor
    row_scales: Tensor
    row_zeros: Tensor | None
    order: Tensor | None

    def __init__(self, plain: nn.Linear, scheme: Scheme, has_bias: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.scheme, self.zero_point = scheme, 0
        for name, shape in scheme.shapes(self.in_features, self.out_features).items():
            dtype = None if name == "scales" else torch.int32
            self.register_buffer(name, plain.weight.new_empty(shape, dtype=dtype))
        bias = nn.Parameter(plain.weight.new_empty(self.out_features), requires_grad=False)
        self.bias = bias if has_bias else None

    def arrange(self, name: str) -> None:
        """Once the checkpoint's tensors are loaded."""
        scheme, order = self.scheme, None
        numbers = scheme.unpack(self.qweight).T if scheme.is_awq else scheme.unpack(self.qweight.T)
        if (groups := getattr(self, "g_idx", None)) is not None:
            in_order, order = groups.sort(stable=True)
            inputs = torch.arange(len(groups), device=groups.device)
            even = inputs // (len(groups) if scheme.group_size == -1 else scheme.group_size)
            expect(bool((in_order == even).all()), f"{name}g_idx does not fill each group evenly")
            order = None if order.equal(inputs) else order
        zeros = scheme.unpack(self.qzeros).T + scheme.zero_offset
        is_one = bool((zeros == zeros[0, 0]).all())
        self.zero_point = int(zeros[0, 0]) if is_one else scheme.zero_offset
        held = {
            "rows": scheme.pack(numbers if order is None else numbers[:, order]),
            "row_scales": self.scales.T.contiguous(),
            "row_zeros": None if is_one else (zeros - self.zero_point).byte().contiguous(),
            "order": order,
        }
        for key, x in held.items():
            self.register_buffer(key, x, persistent=False)
        del self.qweight

    def _stored_weight(self) -> Tensor:
        numbers = unpacked(self.rows, self.scheme.packing)
        if self.scheme.is_awq:
            return self.scheme.pack(numbers.T, for_awq=True)
        numbers = numbers if self.order is None else numbers[:, self.order.argsort()]
        return self.scheme.pack(numbers).T.contiguous()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(self, "rows"):
            destination[f"{prefix}qweight"] = self._stored_weight()

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if hasattr(self, "rows"):
            self.register_buffer("qweight", self._stored_weight())
        super()._load_from_state_dict(state, prefix, *others)
        self.arrange(prefix)

    def forward(self, x: Tensor) -> Tensor:
        coding = self.zero_point, self.scheme.packing
        weight = NarrowWeight(self.rows, self.row_scales, self.row_zeros, *coding)
        x = x if self.order is None else x.index_select(-1, self.order)
        return narrow_linear(x, weight, self.bias)
