"""Values for those fake tensors that do not depend on the weights.

A model's Python code may read its positions, as dynamic rope scaling does.
"""

from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.graph.nodes import aten, tensors_in
from fusedk.lowering.torch_internals import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    schema_of,
    storage_of,
    tree_map_only,
    without_modes,
)

_MOST_BYTES = 2**23  # The positions of the longest input.
_UNSET = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class KnownValues(TorchDispatchMode):
    """Above a fake mode, it also computes each small result whose operands are all known."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By a fake storage, which is kept so that its key stays its own: that and the real one.
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or func.namespace == "prim":
            return func(*args, **kwargs)
        is_known = func.namespace == "aten" and all(map(self._is_known, tensors_in((args, kwargs))))
        if is_known and torch.Tag.data_dependent_output in func.tags:
            return self._compute(func, args, kwargs)
        result = func(*args, **kwargs)
        if written := _written_by(func, args, kwargs):
            if is_known and all(isinstance(x, FakeTensor) for x in written):
                self._compute(func, args, kwargs)
            else:
                for x in filter(_is_plain, written):
                    self._storages.pop(storage_of(x), None)
        elif is_known and func.overloadpacket not in _UNSET:
            self._remember(tensors_in(result), func, args, kwargs)
        return result

    def _remember(self, results: list[Tensor], *call: Any) -> None:
        if all(map(self._is_known, results)) or not all(map(_is_small, results)):
            return
        for fake, real in zip(results, tensors_in(self._compute(*call)), strict=True):
            with without_modes():
                room = torch.UntypedStorage(fake.untyped_storage().nbytes())
                self._storages[storage_of(fake)] = fake.untyped_storage(), room
                self._real(fake).copy_(real)

    def _is_known(self, x: Tensor) -> bool:
        if isinstance(x, FakeTensor):
            return _is_plain(x) and storage_of(x) in self._storages
        return type(x) is Tensor and x.is_cpu

    def _real(self, x: Tensor) -> Tensor:
        if not isinstance(x, FakeTensor):
            return x
        place = self._storages[storage_of(x)][1], x.storage_offset(), x.shape, x.stride()
        return torch.empty(0, dtype=x.dtype).set_(*place)

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        with without_modes():
            args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
            return func(*args, **kwargs)


def _is_plain(x: Tensor) -> bool:
    return isinstance(x, FakeTensor) and x.layout == torch.strided and x.is_cpu


def _is_small(x: Tensor) -> bool:
    return _is_plain(x) and x.untyped_storage().nbytes() <= _MOST_BYTES


def _written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    parameters = schema_of(func).arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(x.name) for x in parameters if x.is_write])
