"""Whether modules are as they were, at a cost that a decode step can bear."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from fusedk import _C
from fusedk.lowering.torch_internals import children_of, hooks_of, tensor_tables_of

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Without its children, parameters, buffers and hooks."""
    return {name: x for name, x in vars(module).items() if name not in _BOOKKEEPING}


class Snapshot:
    """Modules' children, forward hooks and attributes, down through dictionaries, lists and sets.

    Of parameters and buffers it notes only names and types, so it keeps no old weight alive.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        found = [*_containers_in((x for m in modules for x in attributes_of(m).values()), set())]
        self._tensor_tables = [table for x in modules for table in tensor_tables_of(x)]
        self._dicts: list[dict[Any, Any]] = [*map(vars, modules), *map(children_of, modules)]
        self._dicts += [table for x in modules for table in hooks_of(x)]
        self._dicts += [x for x in found if isinstance(x, dict)]
        self._lists = [x for x in found if isinstance(x, list | set)]
        self._writes = _C.DictWrites(self._dicts + self._tensor_tables)
        self._count = self._writes.count()
        self._in_dicts, self._in_lists = self._contents_of_dicts(), _contents(self._lists)

    def holds(self) -> bool:
        if (count := self._writes.count()) != self._count:
            # `eval` and `to` write what was there already.
            if not _are_same(self._contents_of_dicts(), self._in_dicts):
                return False
            self._count = count
        return _are_same(_contents(self._lists), self._in_lists)

    def _contents_of_dicts(self) -> list[Any]:
        values = chain.from_iterable(x.values() for x in self._dicts)
        tensors = chain.from_iterable(x.values() for x in self._tensor_tables)
        return [*_contents(self._dicts + self._tensor_tables), *values, *map(type, tensors)]


def _contents(containers: Iterable[Any]) -> list[Any]:
    """Each is followed by its items, so that one cannot move to the next unseen."""
    return [x for container in containers for x in (container, *container)]


def _are_same(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(is_, some, others))


def _containers_in(items: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict | list | set | tuple) and id(item) not in seen:
            seen.add(id(item))
            yield item
            yield from _containers_in(item.values() if isinstance(item, dict) else item, seen)
