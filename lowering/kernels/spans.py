"""Where the number of tokens varies, one kernel serves a span of them, so that few are compiled."""

from itertools import pairwise

from fusedk.lowering.runtime.platform import Device

Span = tuple[int, int]  # It has the counts above the first, up to the second.
_SPANS = list(pairwise((0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 16384)))
_SAMPLES = 8


def span_of(count: int) -> Span:
    """The span that holds this number of tokens. The last span has no end."""
    return next((span for span in _SPANS if count <= span[1]), _SPANS[-1])


def samples_of(span: Span) -> list[int]:
    """Token counts within the span, evenly spaced on a logarithmic scale."""
    start, end = max(span[0], 1), span[1]
    return [round(start * (end / start) ** ((i + 1) / _SAMPLES)) for i in range(_SAMPLES)]


def count_to_choose_for(count: int, device: Device) -> int:
    return span_of(count)[1] if device.tokens_vary else count
