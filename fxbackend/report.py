"""The report: what fusedk made of a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fusedk.lowering.graph.sites import Site

FORMAT_VERSION = 1
PATTERNS = (
    "linear",
    "rmsnorm",
    "layernorm",
    "rotary",
    "attention",
    "einsum",
    "gated_mlp",
    "kv_write",
)


class Report:
    """The result of `fusedk.explain`. Print it, or read `to_dict()`."""

    def __init__(
        self,
        device: str,
        graphs: int,
        graph_breaks: Sequence[dict[str, Any]],
        sites: Sequence[Site],
    ) -> None:
        self._device, self._graphs, self._graph_breaks, self._sites = (
            device,
            graphs,
            graph_breaks,
            sites,
        )

    def to_dict(self) -> dict[str, Any]:
        """The report as data that JSON can hold. docs/report.md defines the format."""
        return {
            "version": FORMAT_VERSION,
            "device": self._device,
            "graphs": self._graphs,
            "graph_breaks": [dict(each) for each in self._graph_breaks],
            "patterns": {pattern: self._counts(pattern) for pattern in PATTERNS},
            "sites": list(map(asdict, self._sites)),
        }

    def _counts(self, pattern: str) -> dict[str, int]:
        sites = [site for site in self._sites if site.pattern == pattern]
        return {
            "fused": sum(site.op is not None for site in sites),
            "native": sum(site.kernel is not None for site in sites),
            "missed": sum(site.op is None for site in sites),
        }

    def __str__(self) -> str:
        row = "{:<12}{fused:>7}{native:>8}{missed:>8}".format
        lines = [
            f"device {self._device}, graphs {self._graphs}, graph breaks {len(self._graph_breaks)}",
            row("pattern", fused="fused", native="native", missed="missed"),
            *(
                row(name, **counts)
                for name in PATTERNS
                if any((counts := self._counts(name)).values())
            ),
        ]
        reasons = Counter(
            f"{site.pattern} {'not native' if site.op else f'missed at {site.source!r}'}: {site.reason}"
            for site in self._sites
            if site.reason
        )
        return "\n".join([*lines, *(f"{count} x {reason}" for reason, count in reasons.items())])
