"""A kernel's source: its named constants, its file, and a check of its parameters' layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch

_TYPES = {
    torch.float32: "float",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "u8",
    torch.int32: "int",
    torch.int64: "Index",
}


@dataclass(frozen=True)
class Enumerator:
    enum: str
    name: str


@dataclass(frozen=True)
class Template:
    name: str
    arguments: "tuple[torch.dtype | int | Template, ...]"


@dataclass(frozen=True)
class Header:
    path: str


@dataclass(frozen=True)
class Function:
    returns: str
    parameters: str
    statements: tuple[str, ...]
    header: str = "portable/expression/functions.h"  # That has what it calls.


@dataclass(frozen=True)
class Namespace:
    """The constants of a part of a kernel, where their names would clash with the kernel's own."""

    constants: "Mapping[str, Constant]"


Constant = bool | int | torch.dtype | Enumerator | Template | Header | Function | Namespace


@dataclass(frozen=True)
class InBuffer:
    """A pointer into one of a launch's buffers, which are numbered as they first appear."""

    index: int


Kind = InBuffer | Literal["null", "integer", "real"]  # Of a field of `Params`.


def kernel_source(name: str, constants: Mapping[str, Constant], fields: Mapping[str, int]) -> str:
    """`fields` are the members of `Params` in the launcher's order, each with its 8-byte words."""
    *offsets, size = accumulate((8 * words for words in fields.values()), initial=0)
    return "\n".join(
        [
            '#include "portable/common.h"',
            *(_definition(key, constant) for key, constant in constants.items()),
            f'#include "{name}.cu"',
            f"static_assert(sizeof(Params) - {size} < alignof(Params));",
            *(
                f"FK_ASSERT_OFFSET({field}, {at});"
                for field, at in zip(fields, offsets, strict=True)
            ),
            "",
        ]
    )


def _definition(name: str, constant: Constant) -> str:
    if isinstance(constant, Header):
        return f'#define {name} "{constant.path}"'
    if isinstance(constant, Namespace):
        members = constant.constants
        headers = (f'#include "{x.header}"' for x in members.values() if isinstance(x, Function))
        inner = (_definition(key, member) for key, member in members.items())
        return "\n".join([*dict.fromkeys(headers), f"namespace {name} {{", *inner, "}"])
    if isinstance(constant, Function):
        opening = f"FK_FUNCTION {constant.returns} {name}({constant.parameters}) {{"
        body = (f"  {statement}" for statement in constant.statements)
        return "\n".join([f'#include "{constant.header}"', opening, *body, "}"])
    is_type = isinstance(constant, torch.dtype | Template)
    return f"{'using' if is_type else 'constexpr auto'} {name} = {_text(constant)};"


def _text(constant: Constant) -> str:
    match constant:
        case torch.dtype():
            return _TYPES[constant]
        case Template(name, arguments):
            return f"{name}<{', '.join(map(_text, arguments))}>"
        case Enumerator(enum, name):
            return f"{enum}::{name}"
    return str(constant).lower()
