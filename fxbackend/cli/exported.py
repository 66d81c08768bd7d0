"""Targets saved by `torch.export.save`."""

import zipfile
from pathlib import Path

import torch
from torch import fx
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive._package import load_pt2

from fusedk.cli.errors import failing_as, refuse_unless
from fusedk.cli.workload import Request, Workload
from fusedk.lowering.graph.nodes import aten, graphs_in
from fusedk.lowering.torch_internals import OpOverload


def load_exported(path: Path, request: Request) -> Workload:
    request.refuse(
        *("dtype", "batch", "length", "decode", "attention", "weights"),
        because="an exported program's graph and inputs are fixed",
    )
    refuse_unless(zipfile.is_zipfile(path), f"{path} is not an archive from torch.export.save")
    with failing_as(f"torch {torch.__version__} cannot load {path}"):
        # `torch.export.load` is this, but it hides why a file is refused.
        programs = load_pt2(path).exported_programs
        refuse_unless(programs, f"{path} holds no exported program")
        program = programs.get("model") or next(iter(programs.values()))
        refuse_unless(program.example_inputs, f"{path} was saved without example inputs")
        args, kwargs = program.example_inputs
        if request.device:
            program = move_to_device_pass(program, request.device)
        module = program.module(check_guards=False)
    for body in graphs_in(module):
        _spell_as_traced(body)
    workload = Workload(module, args, kwargs, request.train)
    workload.move(request.device, None)
    return workload


def _spell_as_traced(module: fx.GraphModule) -> None:
    """Give fusedk the graph that `torch.compile` would have: export's assertions would part ops."""
    for node in list(module.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif isinstance(node.target, OpOverload) and node.target.namespace == "aten":
            node.target = node.target.overloadpacket
    module.recompile()
