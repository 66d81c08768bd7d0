"""What two processes do for test_two_ranks.py. Each writes its findings as JSON."""

import copy
import json
import runpy
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.backends.debugging import aot_eager
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from fusedk import backend, explain_with, handover
from fusedk.lowering.graph.sites import sites_in
from fusedk.lowering.regions.executable import Executable
from fusedk.patterns.shards import shard_of

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "distributed.py"))
WHOLE = Replicate()
ATEN = {"remainder": "aten"}
# The placements of a layer's input, weight and bias.
LAYERS = {
    "replicated": (WHOLE, WHOLE, WHOLE),
    "columns": (WHOLE, Shard(0), Shard(0)),
    "rows": (Shard(2), Shard(1), WHOLE),
    "tokens": (Shard(0), WHOLE, WHOLE),
}


@contextmanager
def watching():
    """The sites of all graphs, the steps of each launch, and the graphs that are handed over."""
    seen = {"fused": Counter(), "missed": [], "launches": [], "handed_over": 0}
    seen |= {"collectives": [], "summed": 0}  # The latter are in the backward pass.
    lower, run = backend.lower, Executable.run

    def lowering(module, *args):
        sites = sites_in(module)
        late = lower(module, *args)
        seen["fused"].update(site.pattern for site in sites if site.op)
        seen["missed"] += [site.reason for site in sites if not site.op]
        nodes = module.graph.nodes
        seen["collectives"] += [n.args[1] for n in nodes if "all_reduce" in str(n.target)]
        seen["summed"] += sum(n.target is shard_of and any(n.args[1]) for n in nodes)
        return late

    def running(executable, *args):
        seen["launches"] += [[s.op.name for s in launch.steps] for launch in executable.launches]
        return run(executable, *args)

    def handing_over(module, inputs, options):
        """AOTAutograd decides whether DTensors and buckets work. Inductor would take minutes."""
        seen["handed_over"] += 1
        return aot_eager(module, inputs)

    torch.compiler.reset()
    with (
        mock.patch.object(backend, "lower", lowering),
        mock.patch.object(Executable, "run", running),
        mock.patch.object(handover, "hand_over", handing_over),
    ):
        yield seen


def llama(way, step, mesh, **options):
    with watching() as seen:
        error = EXAMPLE["largest_error"](way, EXAMPLE[step], mesh, layers=1, **options)
    return seen | {"error": error}


def llama_alone(training):
    """Forward only: autograd's threads do not survive a fork."""
    model = torch.compile(EXAMPLE["small_llama"](2, 1), backend="fusedk", options=ATEN)
    tokens = torch.randint(128, (2, 8))
    with watching() as seen, torch.set_grad_enabled(training):
        model(input_ids=tokens, labels=tokens if training else None, use_cache=False)
    return seen


def distance(got, wanted):
    assert got.placements == wanted.placements
    return float((got.full_tensor() - wanted.full_tensor()).abs().max().detach())


def layer(mesh, placements, outputs=6):
    """In inference, and with gradients."""
    torch.manual_seed(0)
    pairs = zip([(4, 2, 8), (outputs, 8), (outputs,)], placements, strict=True)
    args = [distribute_tensor(torch.randn(shape), mesh, [place]) for shape, place in pairs]
    twins = copy.deepcopy(args)
    with watching() as seen:
        compiled = torch.compile(lambda *args: F.linear(*args), backend="fusedk", options=ATEN)
        with torch.no_grad():
            errors = [distance(compiled(*args), F.linear(*args))]
        for function, given in ((compiled, args), (F.linear, twins)):
            function(*(x.requires_grad_() for x in given)).full_tensor().sin().sum().backward()
    errors += [distance(x.grad, y.grad) for x, y in zip(args, twins, strict=True)]
    return seen | {"error": max(errors)}


def overwritten(mesh):
    def model(x, weight):
        wrapped = DTensor.from_local(x, mesh, [WHOLE])
        results = []
        for written in (weight, wrapped, weight.to_local(), x):
            results.append(F.linear(DTensor.from_local(x, mesh, [WHOLE]), weight).to_local())
            written.mul_(2)
        return [*results, F.linear(wrapped, weight).to_local()]

    x, weight = torch.ones(1, 8), distribute_tensor(torch.ones(6, 8), mesh, [Shard(0)])
    with watching() as seen, torch.no_grad():
        results = torch.compile(model, backend="fusedk", options=ATEN)(x, weight)
    return seen | {"results": [y.unique().tolist() for y in results]}


def siblings(mesh, between):
    """Two layers on one input, with gradients."""

    def model(x, first, second):
        x = x * 1
        y = F.linear(DTensor.from_local(x, mesh, [WHOLE]), first).to_local()
        between(x)
        return y * F.linear(DTensor.from_local(x, mesh, [WHOLE]), second).to_local()

    torch.manual_seed(0)
    x = torch.randn(2, 8, requires_grad=True)
    weights = [distribute_tensor(weight, mesh, [Shard(0)]) for weight in torch.randn(2, 6, 8)]
    with watching() as seen:
        runs = (torch.compile(model, backend="fusedk", options=ATEN), model)
        got, wanted = (torch.autograd.grad(run(x, *weights).sum(), x)[0] for run in runs)
    return seen | {"error": float((got - wanted).norm() / wanted.norm())}


def verifying(mesh):
    x, weight = (distribute_tensor(torch.ones(2, 8), mesh, [WHOLE]) for _ in range(2))
    try:
        explain_with(verify=True)(lambda: F.linear(x, weight))
    except Exception as error:
        return str(error)


def two_collectives(mesh):
    """Joining the layers would put the first collective, which waits for one, after the second."""

    def model(x, weight):
        total = collectives.all_reduce(F.linear(x, weight), "sum", mesh)
        largest = collectives.all_reduce(x, "max", mesh)
        return total + 0, largest + 0, F.linear(x, weight.flip(0))

    with watching() as seen, torch.no_grad():
        torch.compile(model, backend="fusedk", options=ATEN)(torch.ones(1, 8), torch.ones(8, 8))
    return seen


def main(rank, folder, alone):
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    findings = {name: layer(mesh, placements) for name, placements in LAYERS.items()}
    findings |= {
        "gathered": layer(mesh, (Shard(0), Shard(0), Shard(0))),
        "uneven": layer(mesh, LAYERS["columns"], outputs=5),
        "overwritten": overwritten(mesh),
        "siblings": siblings(mesh, lambda x: None),
        "parted siblings": siblings(mesh, lambda x: x.mul_(2)),
        "verifying": verifying(mesh),
        "two collectives": two_collectives(mesh),
        "ddp": llama("ddp", "gradients", mesh),
        "fsdp": llama("fsdp", "gradients", mesh, **ATEN, kernels="own"),
        "tensor": llama("tensor", "gradients", mesh, kernels="own"),
        "tensor inference": llama("tensor", "logits", mesh, **ATEN),
    }
    (folder / f"{rank}.json").write_text(json.dumps(findings | alone))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks inherit what these first compilations have imported, which saves seconds.
    alone = {"alone": llama_alone(True), "alone inference": llama_alone(False)}
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]), alone), 2, start_method="fork")
