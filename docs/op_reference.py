"""Write the end of ops.md from the ops' signatures and docstrings.

    python docs/op_reference.py

An op's devices are found by planning each of its selftest samples for each device.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from fusedk import ops
from fusedk.lowering.kernels.records import Step
from fusedk.lowering.ops.definition import OPS, Op
from fusedk.lowering.regions.planner import plan
from fusedk.lowering.runtime import cuda, hip, metal
from fusedk.lowering.runtime.platform import Device, Unsupported
from fusedk.lowering.runtime.targets import description_of
from fusedk.selftest import SAMPLES

PAGE = Path(__file__).with_name("ops.md")
MARK = "<!-- `python docs/op_reference.py` writes the rest of this page. -->\n"
SECTIONS = {
    "Linear layers and GEMM": "linear gated_linear accumulate_linear einsum gemm vendor_gemm "
    "einsum_into",
    "Norms": "rms_norm layer_norm",
    "Attention and caches": "attention linear_attention cache_write rotary_cache_write "
    "paged_attention",
    "RoPE": "rotary rotary_pair rotary_in_place",
    "Mixtures of experts": "top_k_routing experts routing_metadata scatter_tokens expert_linear "
    "combine_experts",
    "Grouped GEMM": "grouped_gemm prefix_grouped_gemm masked_grouped_gemm k_grouped_gemm "
    "group_alignment",
    "Block-scaled GEMM": "quantise scaled_gemm scaled_einsum gapped_gemm scaled_grouped_gemm "
    "scaled_prefix_grouped_gemm scaled_masked_grouped_gemm scaled_k_grouped_gemm",
    "Layouts of scales": "column_major_scales pack_scales pack_grouped_scales transform_scales "
    "aligned_size",
    "Sparse attention and hyper-connections": "indexer_logits paged_indexer_logits "
    "indexer_schedule prenorm_product",
    "A gpt-oss block": "embedding yarn_parameters yarn_rotate fused_qkv sink_attention",
    "Elementwise": "add multiply fill",
}
_NAMES = " ".join(SECTIONS.values()).split()
_HOPPER = cuda.describe((9, 0), multiprocessors=132)
_GPUS = {
    "Hopper": _HOPPER,
    "other NVIDIA GPUs": cuda.describe((8, 0), multiprocessors=108),
    "HIP": hip.describe(multiprocessors=304),
    "Metal": metal.describe(cores=40),
}


def _has_kernel(step: Step, device: Device) -> bool:
    try:
        return bool(plan([step], step.results, device, "own"))
    except Unsupported:
        return False


def _devices(steps: list[Step]) -> str:
    names = [name for name, gpu in _GPUS.items() if any(_has_kernel(x, gpu) for x in steps)]
    names = ["every GPU"] if len(names) == len(_GPUS) else names
    names += ["the CPU"] * any(_has_kernel(x, description_of("cpu")) for x in steps)
    return f"Has a kernel on {' and '.join(names) or 'no device'}."


def _signature(name: str) -> str:
    parameters = inspect.signature(getattr(ops, name)).parameters.values()
    listed = ", ".join(str(x.replace(annotation=x.empty)) for x in parameters).replace("'", '"')
    return textwrap.fill(f"{name}({listed})", 110, subsequent_indent=" " * 4)


def _linked(function: object) -> str:
    """The docstring, with links to the other ops that it names."""
    own = {*inspect.signature(function).parameters, getattr(function, "name", None)}
    names = "|".join(name for name in _NAMES if name not in own)
    return re.sub(rf"`({names})`", r"[`\1`](#\1)", inspect.getdoc(function))


def _paragraphs() -> Iterator[str]:
    steps = [step for x in SAMPLES for step in x.plan(x.dtypes[0], _HOPPER, "own").steps]
    for heading, names in SECTIONS.items():
        yield f"## {heading}"
        for name in names.split():
            function = getattr(ops, name)
            yield f"### `{name}`\n\n```text\n{_signature(name)}\n```\n\n{_linked(function)}"
            if isinstance(function, Op):
                yield _devices([step for step in steps if step.op is function])
    yield "## The compiler's own ops\n\nReports also name these, which cannot be called directly."
    built_in = (x for x in OPS.values() if x.reference.__module__.startswith("fusedk."))
    own = {x.name: x for x in built_in if x.name not in _NAMES}
    rows = (f"| `{name}` | {_linked(own[name]).splitlines()[0]} |" for name in sorted(own))
    yield "\n".join(["| Op | Meaning |", "|---|---|", *rows])


def page() -> str:
    written = PAGE.read_text("utf-8").partition(MARK)[0]
    return "\n\n".join([f"{written}{MARK}".rstrip(), *_paragraphs()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
