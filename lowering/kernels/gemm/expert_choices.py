"""Describing to kernels which expert's weights multiply each row."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant, Enumerator
from fusedk.lowering.kernels.layouts import strided
from fusedk.lowering.kernels.records import supported

_MOST_CHOICES = 32  # The most experts of one token, since a thread holds a vector for each.


def per_assignment(x: Tensor | None) -> dict[str, Any]:
    return strided(x, ("token_stride", "step"))


@dataclass(frozen=True)
class Choices:
    """The `Choices` of portable/routing/choices.h. `ids` are [token, choice]."""

    ids: Tensor
    experts: int
    out_of_range: str = "error"

    def __post_init__(self) -> None:
        supported(0 < self.k <= _MOST_CHOICES, f"a token has no experts, or over {_MOST_CHOICES}")
        supported(self.ids.numel() < 2**30, "there are too many tokens")

    @property
    def k(self) -> int:
        return self.ids.shape[1]

    @property
    def constants(self) -> dict[str, Constant]:
        wraps, skips = (self.out_of_range == mode for mode in ("wrap", "skip"))
        return {"Id": self.ids.dtype, "K": self.k, "WRAPS": wraps, "SKIPS": skips}

    @property
    def params(self) -> dict[str, Any]:
        return {"ids": per_assignment(self.ids), "experts": self.experts}


@dataclass(frozen=True)
class Chosen:
    """Which expert's weights each row of a result reads in place: portable/few_rows/expert.h.

    In the form `offsets`, `choices.ids` holds the first row of each expert.
    """

    form: str = "none"
    choices: Choices | None = None
    sharers: int = 1  # The rows of the result that come from one row of the input.
    follows: bool = False  # The previous launch has waited for the choices.

    @property
    def waits_first(self) -> bool:
        return self.choices is not None and not self.follows

    @property
    def constants(self) -> dict[str, Constant]:
        unused: dict[str, Constant] = {"Id": torch.int32, "K": 1, "WRAPS": False, "SKIPS": False}
        return (self.choices.constants if self.choices else unused) | {
            "CHOICE": Enumerator("Choice", self.form),
            "FOLLOWS": self.follows,
            "SHARERS": self.sharers,
        }

    @property
    def params(self) -> dict[str, Any]:
        return self.choices.params if self.choices else {"ids": per_assignment(None), "experts": 0}

    def early(self, *tensors: Tensor | None) -> list[Tensor | None]:
        """What the kernel reads before it waits: these and the ids, unless it must wait first."""
        return [] if self.waits_first else [*tensors, self.params["ids"]["data"]]


DENSE = Chosen()
