"""The arguments of the commands that take a model."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from fusedk.cli.workload import Attention, Weights
from fusedk.lowering.ops.policy import Policy
from fusedk.options import Precision

_TARGET = "A Hugging Face model id or folder, file.py:function, module:function, or a .pt2 file."
_MOST = 2**20


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


def _model(text: str, *names: str, **settings: Any) -> Any:
    return _option("Model", text, *names, **settings)


def of_backend(text: str, *names: str, **settings: Any) -> Any:
    return _option("Backend", text, *names, **settings)


def output(text: str, *names: str, **settings: Any) -> Any:
    return _option("Output", text, *names, **settings)


Target = Annotated[str, Argument(help=_TARGET, show_default=False)]
Kernels = Annotated[Policy | None, of_backend("When fusedk's kernels are used.")]
ChosenPrecision = Annotated[Precision, of_backend("With fp8, large layers are quantised.")]
Disable = Annotated[list[str] | None, of_backend("Switch a pattern off.", metavar="NAME")]
Imports = Annotated[
    list[str] | None, of_backend("A file or module with your rules.", "--import", metavar="CODE")
]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, _model("Of weights and inputs.")
]
Batch = Annotated[int | None, _model("Inputs in a batch (1).", min=1, max=_MOST)]
Length = Annotated[int | None, _model("Tokens in an input (128).", min=1, max=_MOST)]
Decode = Annotated[bool, _model("Only the last token, with a static cache.", "--decode")]
Train = Annotated[bool, _model("In training mode, with gradients.", "--train")]
ChosenAttention = Annotated[Attention | None, _model("How transformers spells attention.")]
ChosenWeights = Annotated[Weights | None, _model("Random if the model must run, else none.")]
TrustRemoteCode = Annotated[
    bool, _model("Run the code that comes with a model.", "--trust-remote-code")
]
Verbose = Annotated[bool, output("Show logs, warnings and tracebacks.", "--verbose")]


def backend_options(
    kernels: Policy | None, precision: Precision, disable: list[str] | None
) -> dict[str, Any]:
    options = {"precision": precision, "disable": ",".join(disable or ())}
    return options | ({"kernels": kernels} if kernels else {})
