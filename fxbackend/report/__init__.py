"""The report: what fusedk made of a model."""

from copy import deepcopy
from typing import Any

from fusedk.report.operations import Operation
from fusedk.report.page import render
from fusedk.report.tables import headlines, plain_text, tables_of


class Report:
    """The result of `fusedk.explain`. Print it, show it in a notebook, or read `to_dict()`."""

    def __init__(self, data: dict[str, Any], operations: list[Operation]) -> None:
        self._data, self._operations = data, operations

    def to_dict(self) -> dict[str, Any]:
        """The report as data that JSON can hold. docs/report.md defines the format."""
        return deepcopy(self._data)

    def to_html(self) -> str:
        """A page that needs no other file, with a picture of each kind of layer."""
        return render(self._data, self._operations, whole_page=True)

    def _repr_html_(self) -> str:
        return render(self._data, self._operations, whole_page=False)

    def __repr__(self) -> str:
        return plain_text(headlines(self._data), tables_of(self._data))


def extended(report: Report, **more: Any) -> Report:
    """The report with the keys that only the command line knows."""
    return Report(report._data | more, report._operations)
