"""The product template, on portable/staged_product.cu and finish_product.cu."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusedk.lowering.codegen.source import Constant
from fusedk.lowering.configs.choice import Rules, powers_of_two
from fusedk.lowering.expression.ir import IDENTITY
from fusedk.lowering.kernels.records import Launch
from fusedk.lowering.kernels.templates.configs import ProductConfig
from fusedk.lowering.kernels.templates.operands import (
    Axes,
    TemplateProblem,
    describe_operands,
    packs,
    template_function,
)
from fusedk.lowering.kernels.templates.template import (
    FLOAT_BYTES,
    Description,
    Template,
    vector_rule,
)
from fusedk.lowering.runtime.platform import Device
from fusedk.lowering.shapes import ceil_div

_UNCHANGED = template_function(IDENTITY, ["product"])
_MOST_TILE, _MOST_SIZE, _MOST_DEPTH = 256, 2**30, 2**16 - 1
_REGISTER_FILE, _RESIDENT_THREADS = 2**16, 512  # Both are for one multiprocessor.
_OTHER_REGISTERS = 48  # A thread's terms and addresses.
_MOST_REGISTERS, _MOST_UNROLLED, _MOST_SPLIT_GROUPS = 255, 1024, 8192  # These bound a search.
_FINISHING_THREADS = 64
_LEAST_PIECE, _LONG_PIECE = 64, 256  # Lengths of one split along K.
# Largest first.
_TILINGS = [
    ProductConfig(4, 8, 16, 16, 8, tile_k=32, unroll_k=8, loaders_x=8, loaders_y=16),
    ProductConfig(4, 8, 8, 16, 8, tile_k=16, unroll_k=8, loaders_x=4, loaders_y=16),
    ProductConfig(4, 8, 8, 8, 8, tile_k=16, unroll_k=8, loaders_x=4, loaders_y=16),
    ProductConfig(4, 8, 8, 4, 4, tile_k=16, unroll_k=8, loaders_x=4, loaders_y=16),
]


@dataclass(frozen=True)
class _Factor:
    """A, or B transposed, so that the sum runs along the last axis."""

    tensor: Tensor

    @property
    def k_inner(self) -> bool:
        (own, k), (own_stride, k_stride) = self.tensor.shape, self.tensor.stride()
        return own == 1 or (k > 1 and k_stride <= own_stride)

    @property
    def inner_last(self) -> Tensor:
        return self.tensor if self.k_inner else self.tensor.T

    def is_packed(self, vector: int) -> bool:
        x = self.inner_last
        starts = int(x.storage_offset()), x.shape[1], x.stride(0) * (len(x) > 1)
        return packs(vector, x.stride(1), starts)

    def params(self) -> dict[str, Any]:
        x = self.inner_last
        return {"data": x, "inner_step": x.stride(1), "outer_step": x.stride(0)}


class Product(Template[ProductConfig]):
    family = "product"
    related = tuple({"layout": layout} for layout in ("NN", "NT", "TN", "TT"))
    config_type = ProductConfig

    def __init__(self, problem: TemplateProblem, a: Tensor, b: Tensor) -> None:
        self._problem, self._a, self._b = problem, _Factor(a), _Factor(b.T)
        layout = "TN"[self._a.k_inner] + "NT"[self._b.k_inner]
        self.name, self.kind = f"product {layout}", {"layout": layout, "factors": a.dtype}
        self.sizes = {"m": a.shape[0], "n": b.shape[1], "k": a.shape[1]}
        self.space = {
            "vector": (1, 2, 4),
            **dict.fromkeys(("threads_m", "threads_n"), powers_of_two(2, 64)),
            **dict.fromkeys(("outputs_m", "outputs_n"), powers_of_two(1, 16)),
            "tile_k": powers_of_two(8, 64),
            "unroll_k": powers_of_two(1, 16),
            **dict.fromkeys(("loaders_x", "loaders_y"), powers_of_two(1, 128)),
            "depth": powers_of_two(1, 256),
            **dict.fromkeys(("fetch_a", "fetch_b"), ("staged",)),
        }

    def default(self, device: Device) -> ProductConfig:
        """The largest tile that is mostly used, and whose groups can fill the device."""
        m, n, k = self.sizes.values()
        paying_depth = max(8, k // _LONG_PIECE)
        for config in self.hints(device):
            tiles = self._tiles(config)
            used = m * n / (tiles * config.tile_m * config.tile_n)
            if used > 0.75 and 2 * tiles * min(config.depth, paying_depth) >= _room(config, device):
                break
        return config

    def hints(self, device: Device) -> Iterator[ProductConfig]:
        for tiling in _TILINGS:
            depth = min(
                _room(tiling, device) // self._tiles(tiling), self.sizes["k"] // _LEAST_PIECE
            )
            yield replace(tiling, depth=max(depth, 1))

    def _tiles(self, config: ProductConfig) -> int:
        m, n, _ = self.sizes.values()
        return max(ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n), 1)

    def is_sensible(self, config: ProductConfig) -> bool:
        m, n, k = self.sizes.values()
        return (
            config.threads_m * config.threads_n <= _RESIDENT_THREADS
            and _registers(config) <= _MOST_REGISTERS
            and 16 <= config.outputs_m * config.outputs_n * config.unroll_k <= _MOST_UNROLLED
            and config.tile_m <= max(2 * m, 16)
            and config.tile_n <= max(2 * n, 16)
            and (config.depth - 1) * _piece_length(k, config) < k
            and self._tiles(config) * (config.depth - 1) < _MOST_SPLIT_GROUPS
        )

    def traits(
        self, sizes: Mapping[str, Any], config: ProductConfig, device: Device
    ) -> Iterable[float]:
        m, n, k = sizes["m"], sizes["n"], sizes["k"]
        area, threads = config.tile_m * config.tile_n, config.threads_m * config.threads_n
        down, across = ceil_div(m, config.tile_m), ceil_div(n, config.tile_n)
        share = down * across * config.depth / device.multiprocessors
        piece, waves = _piece_length(k, config), share / _resident_blocks(config)
        # Over the work that is asked for: what the busiest multiprocessor computes and loads.
        waste = math.ceil(share) * area * piece * device.multiprocessors / (m * n * k)
        loads = waste * (config.tile_m + config.tile_n) / area
        terms = waste * (config.outputs_m + config.outputs_n) / (area / threads)
        # How many instructions move a vector along each axis.
        moves = (config.vector if size % config.vector else 1 for size in (m, n, k))
        return (
            *(m * n * k, m * n, math.gcd(n, 4), math.gcd(k, 4), *moves),
            *(area, threads, area / threads, _registers(config), area / threads * config.unroll_k),
            *(share, share * threads, waves, math.ceil(waves) / waves, waste, loads, terms),
            *(waste + 16 * loads + terms, math.ceil(waves) * piece / config.tile_k),
            *(piece, piece * area / threads, (config.depth - 1) / k + 1e-4),
            *(config.tile_m / m, config.tile_n / n, config.tile_k / config.unroll_k),
            *_staging_traits(sizes, config),
        )

    def needs(self, config: ProductConfig) -> Description:
        m, n, _ = self.sizes.values()
        outputs = config.outputs_m, config.outputs_n
        return Description(
            self.name,
            config,
            self.space,
            self.sizes,
            threads=(config.threads_m, config.threads_n),
            groups=(ceil_div(m, config.tile_m), ceil_div(n, config.tile_n), config.depth),
            registers=outputs[0] * outputs[1] + config.unroll_k * sum(outputs),
            shared_bytes=config.tile_k * (config.tile_m + config.tile_n) * FLOAT_BYTES,
            workspace_bytes=m * n * config.depth * FLOAT_BYTES if config.depth > 1 else 0,
        )

    def rules(self, config: ProductConfig) -> Rules:
        yield vector_rule(config.vector)
        yield config.fetch_a == config.fetch_b == "staged", "both factors must be staged"
        yield (
            config.outputs_m % config.vector == config.outputs_n % config.vector == 0,
            "vector must divide outputs_m and outputs_n",
        )
        yield (
            max(config.tile_m, config.tile_n) <= _MOST_TILE,
            f"a tile is {config.tile_m} by {config.tile_n}, and a side may be {_MOST_TILE}",
        )
        yield config.unroll_k < config.tile_k, "unroll_k must be less than tile_k"
        yield (
            config.loaders_x * config.loaders_y == config.threads_m * config.threads_n,
            "loaders_x * loaders_y must equal threads_m * threads_n",
        )
        yield from self._loading_rules(config)
        yield config.depth <= _MOST_DEPTH, f"depth is {config.depth}, over {_MOST_DEPTH}"
        yield max(self.sizes.values()) < _MOST_SIZE, "the tensors are too large"

    def _loading_rules(self, config: ProductConfig) -> Rules:
        for name, factor, side in (("a", self._a, config.tile_m), ("b", self._b, config.tile_n)):
            inner, outer = (config.tile_k, side) if factor.k_inner else (side, config.tile_k)
            yield (
                inner % (config.loaders_x * config.vector) == 0,
                f"loaders_x * vector must divide {inner}, the contiguous side of {name}'s tile",
            )
            yield (
                outer % config.loaders_y == 0,
                f"loaders_y must divide {outer}, the strided side of {name}'s tile",
            )

    def launches(self, config: ProductConfig, device: Device) -> list[Launch]:
        if config.depth == 1:
            return [self._multiply(self._problem, config)]
        result = self._problem.result
        pieces = result.new_empty((config.depth, *result.shape), dtype=torch.float32)
        constants, operands = _epilogue(self._problem, config)
        constants |= {"THREADS": _FINISHING_THREADS, "AT_ONCE": 32 if config.depth > 16 else 8}
        params = {"operands": operands, "pieces": pieces, "depth": config.depth}
        blocks = ceil_div(operands["xs"]["count"] * len(result), _FINISHING_THREADS)
        last = Launch("portable/finish_product", constants, params, blocks, _FINISHING_THREADS)
        last.dependent = device.architecture.dependent_launch
        return [self._multiply(TemplateProblem(_UNCHANGED, (), (), pieces[0]), config), last]

    def _multiply(self, problem: TemplateProblem, config: ProductConfig) -> Launch:
        constants, operands = _epilogue(problem, config)
        for name, factor in (("A", self._a), ("B", self._b)):
            constants[name] = factor.tensor.dtype
            constants[f"{name}_K_INNER"] = factor.k_inner
            constants[f"{name}_PACKED"] = factor.is_packed(config.vector)
        shape = ("threads_m", "threads_n", "outputs_m", "outputs_n", "loaders_x", "loaders_y")
        constants |= {key.upper(): getattr(config, key) for key in (*shape, "tile_k", "unroll_k")}
        constants |= {"WIDTH": config.vector, "RESIDENT_BLOCKS": _resident_blocks(config)}
        piece_length = _piece_length(self.sizes["k"], config)
        factors = {"a": self._a.params(), "b": self._b.params()}
        params = {"operands": operands, **factors, **self.sizes, "piece_length": piece_length}
        down, across, depth = self.needs(config).groups
        threads = config.threads_m * config.threads_n
        return Launch("portable/staged_product", constants, params, down * across, threads, depth)


def _epilogue(problem: TemplateProblem, config: ProductConfig) -> tuple[dict[str, Constant], Any]:
    result = problem.result
    ys, xs = (Axes.of(problem.tensors, [dim], result) for dim in (0, 1))
    return describe_operands(problem, xs, ys, xs.usable(config.vector), piece_stride=result.numel())


def _staging_traits(sizes: Mapping[str, Any], config: ProductConfig) -> Iterator[float]:
    """What bringing the factors into shared memory costs, which depends on the layout."""
    loads = turned = 0.0
    k_inner = sizes["layout"][0] == "N", sizes["layout"][1] == "T"
    for axis, side, turns in zip("mn", (config.tile_m, config.tile_n), k_inner, strict=True):
        width = 1 if sizes["k" if turns else axis] % config.vector else config.vector
        loads, turned = loads + side / width, turned + side * turns
        yield from (side, config.vector / width, 1 + turns)
    area = config.tile_m * config.tile_n
    yield loads * config.tile_k / (config.threads_m * config.threads_n)
    yield from (loads / area, (turned + 1) / area, (loads + turned) / area)
    yield config.loaders_x * config.vector


def _piece_length(k: int, config: ProductConfig) -> int:
    return ceil_div(k, config.depth * config.tile_k) * config.tile_k


def _room(config: ProductConfig, device: Device) -> int:
    """How many groups fill the device."""
    return device.multiprocessors * _resident_blocks(config)


def _registers(config: ProductConfig) -> int:
    """The values that a thread must have in registers."""
    staged = config.tile_k * (config.tile_m + config.tile_n)
    prefetched = staged // (config.threads_m * config.threads_n)
    return config.outputs_m * config.outputs_n + prefetched + _OTHER_REGISTERS


def _resident_blocks(config: ProductConfig) -> int:
    """Return how many blocks fit a multiprocessor's registers. They hide each other's staging."""
    room = _REGISTER_FILE // _registers(config) // 128 * 128  # Four schedulers share them equally.
    return max(min(room, _RESIDENT_THREADS) // (config.threads_m * config.threads_n), 1)
