"""Sites and numbers as text."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import astuple, replace
from itertools import groupby
from typing import TypeVar

from fusedk.lowering.graph.sites import Site

T = TypeVar("T")
INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")  # A whole part of a module's path.


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a name cannot command a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def percent(share: float | None) -> str:
    """Rounded down, so that only everything is 100%."""
    return "-" if share is None else f"{int(share * 1000 + 1e-9) / 10:.1f}%"


def amount(value: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P"]
    while value >= 999.5 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    return f"{value:.3g} {prefixes[0]}{unit}"


def counted(number: int, noun: str, plural_ending: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else plural_ending}"


def unnumbered(module: str | None) -> tuple[str, ...]:
    """What a module's path has in common with the same module's in every other layer."""
    return tuple(INDEX.split(module or ""))


def folded(modules: Iterable[str | None]) -> str:
    """Paths that differ only in their numbers, as one: `layers.{0-3,7}.mlp`."""
    paths = [module or "" for module in modules]
    numbers = iter(zip(*map(INDEX.findall, paths), strict=True))
    return INDEX.sub(lambda _: _ranges(next(numbers)), paths[0])


def _ranges(numerals: tuple[str, ...]) -> str:
    if len(set(numerals)) == 1:
        return numerals[0]
    numbers = enumerate(sorted(set(map(int, numerals))))
    runs = [[n for _, n in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with equal keys together, in the order of first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def alike(sites: Iterable[Site]) -> list[list[Site]]:
    """The sites that differ only in their layer's number."""
    return grouped(sites, lambda s: (unnumbered(s.module), astuple(replace(s, module=None))))


def place(module: str | None, source: str | None) -> str:
    return f"{module} ({source})" if module and source else module or source or "an unknown place"


def refusals(sites: Iterable[Site]) -> list[str]:
    """A line for each miss and each fallback, with identical layers as one."""
    return [
        printable(
            f"{group[0].pattern} {'falls back' if group[0].op else 'is missed'} at "
            f"{place(folded(site.module for site in group), group[0].source)}: {group[0].reason}"
        )
        for group in alike(site for site in sites if site.reason)
    ]
