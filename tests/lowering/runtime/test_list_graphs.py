"""A long list that is run often becomes a CUDA graph, which follows its tensors when they move."""

import ctypes
import threading

import pytest
import torch
import torch.nn.functional as F

from fusedk import _C
from support.emulator.building import GCC, build

# A kernel's handle is a number, and its parameters are one word. `ran` logs both for each launch.
DRIVER = """
#include <vector>
#include "host/cuda_interface.h"
struct Node { unsigned long kernel, word, cluster = 1, dependent = 0; };
std::vector<Node> nodes;
Node node_of(const cuda::KernelNode* k) { return {k->function, *(unsigned long*)k->params[0]}; }
extern "C" {
Node ran[64];
int count, graph_launches, updates, alive, capturing, refusal;
int cuLaunchKernelEx(const cuda::LaunchConfig* config, unsigned long kernel, unsigned long** args) {
  Node& node = ran[count++] = {kernel, *args[0]};
  for (auto* a = config->attributes; a < config->attributes + config->attribute_count; ++a)
    (a->id == cuda::CLUSTER_DIMENSION ? node.cluster : node.dependent) = a->value[0];
  return 0;
}
int cuGraphCreate(long* graph) { return nodes.clear(), *graph = ++alive, 0; }
int cuGraphAddKernelNode_v2(long* node, long, void*, long, const cuda::KernelNode* kernel) {
  return *node = nodes.size(), nodes.push_back(node_of(kernel)), 0;
}
int cuGraphKernelNodeSetAttribute(long at, int, unsigned* v) { return nodes[at].cluster = *v, 0; }
int cuGraphAddDependencies_v2(long, long* from, long* to, cuda::Edge* edge) {
  return nodes[*to].dependent = edge->type, *from != *to - 1;
}
int cuGraphInstantiateWithFlags(long* executable) { return *executable = ++alive, 0; }
int cuGraphExecKernelNodeSetParams_v2(long, long node, const cuda::KernelNode* kernel) {
  return ++updates, nodes[node].word = node_of(kernel).word, refusal;
}
int cuGraphLaunch() {
  for (const Node& node : nodes) ran[count++] = node;
  return ++graph_launches, 0;
}
int cuGraphExecDestroy() { return --alive, 0; }
int cuGraphDestroy() { return --alive, 0; }
int cuStreamIsCapturing(long, int* status) { return *status = capturing, 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuCtxPushCurrent_v2() { return 0; }
int cuCtxPopCurrent_v2() { return 0; }
void cuGetErrorString() {}
void cuTensorMapEncodeTiled() {}
void cuMemsetD8Async() {}
}
"""
LENGTH, STREAM = 20, 7


class Warm:
    """A list that has become a graph. Launch `i` takes buffer `i % 4`, at offset `i`."""

    def __init__(self):
        self.library = ctypes.CDLL(build(DRIVER, GCC))
        launches = [
            _C.Launch(i, 2, 1, 32, 1 + i % 2, 0, i % 3 > 0, [i], [(0, i % 4)], [])
            for i in range(LENGTH)
        ]
        self.list = _C.LaunchList(_C.CudaDriver(self.library._name, 0), launches)
        assert [self.is_graph([100, 200, 300, 400]) for _ in range(10)] == [False] * 8 + [True] * 2

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def is_graph(self, buffers, stream=STREAM):
        """Run the list, and check what was launched."""
        self["count"].value = self["graph_launches"].value = self["updates"].value = 0
        self.list.run(buffers, stream)
        ran = (ctypes.c_ulong * 4 * self["count"].value).in_dll(self.library, "ran")
        wanted = [[i, buffers[i % 4] + i, 1 + i % 2, i % 3 > 0] for i in range(LENGTH)]
        assert list(map(list, ran)) == wanted
        return self["graph_launches"].value == 1


def test_only_the_kernels_whose_tensors_moved_are_updated():
    warm = Warm()
    for buffers, updates in (
        ([100, 900, 300, 400], 5),
        ([100, 900, 300, 400], 0),
        ([1, 2, 3, 4], 20),
    ):
        assert warm.is_graph(buffers) and warm["updates"].value == updates
    assert warm.list.graph_runs() == 5
    del warm.list
    assert warm["alive"].value == 0


def test_another_stream_and_a_capture_get_single_launches():
    warm = Warm()
    assert not warm.is_graph([5, 6, 7, 8], stream=STREAM + 1)
    warm["capturing"].value = 1
    assert not warm.is_graph([5, 6, 7, 8])
    warm["capturing"].value = 0
    assert warm.is_graph([5, 6, 7, 8])


def test_a_graph_that_the_driver_refuses_is_given_up():
    warm = Warm()
    warm["refusal"].value = 1
    assert not warm.is_graph([5, 6, 7, 8])
    warm["refusal"].value = 0
    assert not warm.is_graph([5, 6, 7, 8])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("rows", [1, 256])
def test_threads_with_moving_inputs_get_what_single_launches_gave(own, monkeypatch, rows):
    lists, make = [], _C.LaunchList
    monkeypatch.setattr(_C, "LaunchList", lambda *args: lists.append(make(*args)) or lists[-1])
    weights = [torch.randn(512, 512, device="cuda").bfloat16() / 23 for _ in range(10)]

    def model(x):
        for weight in weights:
            heads = F.linear(F.rms_norm(x, [512]), weight).view(1, rows, 8, 64).transpose(1, 2)
            attended = F.scaled_dot_product_attention(heads, keys, keys)
            x = x + F.linear(attended.transpose(1, 2).reshape(rows, 512), weight)
        return x

    keys = torch.randn(1, 8, 2048, 64, device="cuda").bfloat16()
    compiled = torch.compile(model, backend="fusedk", options={"remainder": "aten"})
    inputs = list(torch.randn(4, rows, 512, device="cuda").bfloat16())
    wanted, results = list(map(compiled, inputs)), []
    threads = [
        threading.Thread(target=lambda: results.append([compiled(x.clone()) for x in inputs * 20]))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [wanted * 20] * 3, rtol=0, atol=0)
    assert sum(launches.graph_runs() for launches in lists) > 200
