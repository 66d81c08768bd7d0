"""Measured results: those that ship with fusedk, and those in the user's cache."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fusedk.lowering.checks import expect_choice
from fusedk.lowering.runtime.disk_cache import (
    cache_directory,
    changed_at,
    copies_of,
    newest_copy,
    note_use,
    package_folder,
    publish,
)
from fusedk.lowering.runtime.platform import Device

_FORMAT, _VERSION = "fusedk tuning results", 1
_MOST_FILE_BYTES = 2**25
_LEAST_MICROSECONDS, _MOST_MICROSECONDS = 1e-3, 1e12  # No clock gives a time outside these.
Parameters = Mapping[str, Any]


class Key(NamedTuple):
    """A problem. `kind` says in words all that matters besides its sizes."""

    family: str
    kind: str
    sizes: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes)
        return f"{self.family} ({'; '.join(filter(None, (sizes, self.kind)))})"


@dataclass(frozen=True)
class Result:
    key: Key
    timings: Sequence[tuple[Parameters, float]]  # In microseconds, with the winner first.


class Results:
    """One family's stored results on one device. A problem's later result replaces the earlier."""

    def __init__(self, device: str, folders: Iterable[Path]) -> None:
        self.device, self.folders = device, tuple(folders)
        self._kinds: dict[str, dict[Key, Result]] = {}
        for folder in self.folders:
            names = {path.name for copy in copies_of(folder) for path in copy.glob("*.json")}
            for name in sorted(names):
                for result in _read(newest_copy(folder / name), device):
                    self._add(result)

    def of_kind(self, kind: str) -> Mapping[Key, Result]:
        return self._kinds.get(kind, {})

    def all(self) -> list[Result]:
        return [result for results in self._kinds.values() for result in results.values()]

    def store(self, result: Result) -> None:
        """Each has a file of its own, so processes that tune side by side lose nothing."""
        self._add(result)
        name = hashlib.sha256(repr(tuple(result.key)).encode()).hexdigest()[:32]
        folder = folder_in(user_folder(), self.device, result.key.family)
        publish(folder / f"{name}.json", as_text(self.device, [result]).encode())

    def _add(self, result: Result) -> None:
        self._kinds.setdefault(result.key.kind, {})[result.key] = result


def user_folder() -> Path:
    return cache_directory() / "tuning" / f"v{_VERSION}"


def shipped_folder() -> Path:
    return package_folder("fusedk.lowering.configs") / "shipped"


def folder_in(root: Path, device: str, family: str) -> Path:
    return root.joinpath(*("-".join(re.findall("[a-z0-9]+", x.lower())) for x in (device, family)))


def results_for(device: Device, family: str) -> Results:
    shipped = os.environ.get("FUSEDK_SHIPPED_TUNING") or "1"
    expect_choice("FUSEDK_SHIPPED_TUNING", shipped, ("0", "1"))
    name = f"{device.name}, {device.multiprocessors} multiprocessors"
    _, *unpacked = copies_of(folder_in(root := user_folder(), name, family))
    return _loaded(name, family, root, shipped == "1", *map(changed_at, unpacked))


@cache
def _loaded(device: str, family: str, root: Path, with_shipped: bool, *_unpacked: int) -> Results:
    """They are read again whenever a bundle has brought more."""
    roots = [shipped_folder(), root] if with_shipped else [root]
    return Results(device, (folder_in(each, device, family) for each in roots))


def as_text(device: str, results: Iterable[Result]) -> str:
    """JSON, with a line for each result."""
    head = json.dumps({"format": _FORMAT, "version": _VERSION, "device": device})
    lines = (json.dumps(_encoded(result), separators=(",", ":")) for result in results)
    return head[:-1] + ', "results": [\n' + ",\n".join(lines) + "\n]}\n"


def _encoded(result: Result) -> dict[str, Any]:
    return result.key._asdict() | {
        "sizes": dict(result.key.sizes),
        "parameters": list(result.timings[0][0]),
        "timings": [[*values.values(), float(f"{time:.4g}")] for values, time in result.timings],
    }


def _read(path: Path, device: str) -> list[Result]:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise ValueError(f"it has over {_MOST_FILE_BYTES} bytes")
        results = _decoded_file(json.loads(contents := path.read_bytes()), device)
        note_use(path, contents)
        return results
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(f"fusedk ignores the tuning results in {str(path)!r}: {error}", stacklevel=1)
        return []


def _decoded_file(data: Any, device: str) -> list[Result]:
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise ValueError("fusedk did not write it")
    for name, wanted in (("version", _VERSION), ("device", device)):
        if data.get(name) != wanted:
            raise ValueError(f"its {name} is {data.get(name)!r}, not {wanted!r}")
    if not isinstance(data.get("results"), list):
        raise ValueError("it has no results")
    return list(map(_decoded, data["results"]))


def _decoded(item: Any) -> Result:
    match item:
        case {
            "family": str(family),
            "kind": str(kind),
            "sizes": dict(sizes),
            "parameters": list(names),
            "timings": [_, *_] as rows,
        } if (
            all(map(_is_count, sizes.values()))
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names)
            and all(_is_timing(row, len(names)) for row in rows)
        ):
            timings = [(dict(zip(names, row, strict=False)), row[-1]) for row in rows]
            return Result(Key(family, kind, tuple(sorted(sizes.items()))), timings)
    raise ValueError("a result in it is damaged")


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_parameter(value: Any) -> bool:
    """A count, a flag or a word. A number in quotes is none of these."""
    return value.isidentifier() if type(value) is str else type(value) is bool or _is_count(value)


def _is_timing(row: Any, parameters: int) -> bool:
    return (
        isinstance(row, list)
        and len(row) == parameters + 1
        and all(map(_is_parameter, row[:-1]))
        and (type(row[-1]) is float or _is_count(row[-1]))
        and _LEAST_MICROSECONDS <= row[-1] <= _MOST_MICROSECONDS
    )
