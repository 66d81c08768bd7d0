"""Failures as one line each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fusedk.lowering.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
)

_LONGEST = 400
# Dynamo buries the error of an op inside a description of the traced call.
_TRACED_ERROR = re.compile(r"Dynamo failed to run FX node .*: got (.*)")


class Refusal(Exception):
    """The command cannot be carried out. The message says why, and the exit status is 2."""


class NeedsValues(Refusal):
    """The model cannot run on tensors that have only shapes."""


def refuse_unless(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Report any failure of a user's code or files as a failure of `what`."""
    try:
        yield
    except Refusal:
        raise
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise NeedsValues(
            "the model's Python code reads the values of tensors, so it needs real ones: "
            "pass --weights random, or do not build it on the meta device"
        ) from error
    except (Exception, SystemExit) as error:
        raise Refusal(f"{what}: {gist(error)}") from error


def gist(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return ": ".join(str(part) for part in (error.filename, error.strerror) if part)
    if traced := _TRACED_ERROR.search(str(error)):
        return traced[1][:_LONGEST]
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    text = f"{type(error).__name__}: {paragraph}".removesuffix(": ")
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
