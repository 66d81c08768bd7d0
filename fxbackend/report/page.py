"""The report as HTML."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from fusedk.report.operations import Operation
from fusedk.report.pictures import pictures
from fusedk.report.tables import Data, headlines, tables_of
from fusedk.report.wording import percent, printable

# Red is kept for misses.
_HUES = (212, 150, 172, 42, 275, 192, 92, 240, 62, 305)


def render(data: Data, operations: Sequence[Operation], whole_page: bool) -> str:
    # Escaping is what keeps the names in a model from being read as markup.
    environment = Environment(
        loader=PackageLoader("fusedk.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    hues = {name: _HUES[index % len(_HUES)] for index, name in enumerate(data["patterns"])}
    flops = data["flops"]
    shares = {
        "of sites fused": data["coverage"]["sites"],
        "of FLOPs in fusedk ops": data["coverage"]["flops"],
        "of FLOPs on its own kernels": flops["native"] / flops["total"] if flops["total"] else None,
    }
    return environment.get_template("page.html" if whole_page else "body.html").render(
        target=printable(data.get("target", "")),
        headlines=headlines(data),
        shares=[(label, share or 0, percent(share)) for label, share in shares.items()],
        tables=tables_of(data),
        pictures=pictures(operations),
        hues=hues,
    )
