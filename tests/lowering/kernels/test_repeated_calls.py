"""A repeated call finds its plan, and any change to a tensor that matters makes a new one."""

import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from fusedk.lowering import ops
from fusedk.lowering.checks import ArgumentError
from fusedk.lowering.regions.program import Program, layout_key
from fusedk.lowering.runtime.platform import runtime_for


def key_of(*tensors):
    return layout_key(list(tensors))[0]


def test_a_key_tells_layouts_apart_and_not_addresses(device):
    memory = torch.zeros(64, device=device)
    x, moved = memory[:16].view(4, 4), memory[32:48].view(4, 4)
    assert layout_key([x, moved]) == (key_of(moved, x), [x.data_ptr(), moved.data_ptr()])
    narrow = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.uint8, torch.bool)
    narrow += (torch.float8_e4m3fnuz, torch.float4_e2m1fn_x2, torch.int8)
    others = [x.T, x[:2], x[None], x.view(torch.int32), memory[1:17].view(4, 4), x.view(16)]
    others += [x.view(dtype) for dtype in (*narrow, torch.float16, torch.bfloat16)]
    assert len({key_of(each) for each in (x, *others)}) == 1 + len(others)


def test_only_tensors_have_a_layout_key():
    with pytest.raises(TypeError, match="only tensors"):
        key_of(torch.ones(1), None)


def test_an_op_plans_once_for_each_layout_and_its_results_stay_valid(recorded, own, monkeypatch):
    plans, plan = [], Program.plan
    monkeypatch.setattr(Program, "plan", lambda *args: plans.append(1) or plan(*args))
    inputs = [torch.randn(rows, 32) for rows in (2, 3, 2, 3)]
    results = [ops.rms_norm(x, eps=1e-6) for x in inputs]
    torch.testing.assert_close(results, [F.rms_norm(x, [32], eps=1e-6) for x in inputs])
    assert (len(plans), len(recorded)) == (2, 4)
    ops.rms_norm(inputs[0], torch.ones(32))
    with pytest.raises(ArgumentError, match="weight"):
        ops.rms_norm(inputs[0], torch.ones(31))


def test_a_list_refuses_an_operand_that_outgrows_its_output(recorded, own):
    seen = []
    options = {"remainder": "aten"}
    layer = torch.compile(F.linear, backend="fusedk", options=options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "run", lambda *args: seen.append(args))
        layer(torch.randn(2, 16), torch.randn(8, 16))
    program, (x, _), sizes, outputs = seen[0]
    with pytest.raises(ArgumentError, match="linear has been resized"):
        program.run([x, torch.randn(9, 16)], sizes, outputs)


@pytest.mark.inductor
def test_kernels_compile_beside_inductor_which_checks_only_its_own_inputs(launches, monkeypatch):
    from fusedk import handover

    runtime, hand_over = runtime_for(torch.empty(0).device), handover.hand_over
    started, load = threading.Event(), runtime.load
    monkeypatch.setattr(runtime, "_loaded", {})
    monkeypatch.setattr(runtime, "load", lambda call: started.set() or load(call))
    monkeypatch.setattr(
        handover, "hand_over", lambda *args, **kw: started.wait(10) and hand_over(*args, **kw)
    )
    x, weight, other = (torch.randn(rows, 64, dtype=torch.bfloat16) for rows in (1, 32, 5))
    layer = torch.compile(lambda: (F.linear(x, weight), other.cummax(0)[0]), backend="fusedk")
    (result, _), (code,) = run_and_get_code(layer)
    torch.testing.assert_close(result, F.linear(x, weight))
    assert set(runtime._loaded) == {launch.source for launch in launches} != set()
    assert code.count("assert_size_stride(arg") == 1


def test_a_new_length_plans_one_of_equal_layers_and_old_plans_are_dropped(recorded, own):
    def model(x, weights):
        for weight in weights:
            x = F.linear(x, weight)
            x = F.scaled_dot_product_attention(x, x, x)
        return x

    weights = [torch.randn(16, 16) / 4 for _ in range(4)]
    torch._dynamo.mark_dynamic(x := torch.randn(1, 1, 2, 16), 2)
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    compiled(x, weights)
    first = weakref.ref(recorded[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(3, 260):
            recorded.clear()
            result = compiled(x := torch.randn(1, 1, length, 16), weights)
            assert len(recorded) == 4 * len(set(recorded)) > 0
    torch.testing.assert_close(result, model(x, weights))
    assert first() is None
