"""Time models that have few of fusedk's patterns, beside Inductor, on a GPU.

    python benchmarks/convolutional.py [--train]

Calls are timed as a user makes them, with the host's share and without CUDA graphs.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

_ROUNDS, _CALLS = 21, 10


class ResNet(nn.Module):
    """ResNet-50, unless the configuration says otherwise."""

    def __init__(self, **config: object) -> None:
        super().__init__()
        self.model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **config))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).logits


def _stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()),
    )


class UNet(nn.Module):
    """With attention at the coarsest level, as in a diffusion model."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_stage, (3, *widths), widths))
        self.attention = nn.MultiheadAttention(widths[-1], 4, batch_first=True)
        finer = widths[-2::-1]
        self.up = nn.ModuleList(_stage(a + b, b) for a, b in zip(widths[::-1], finer, strict=False))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = self.down[0](images), []
        for stage in self.down[1:]:
            skipped.append(x)
            x = stage(F.max_pool2d(x, 2))
        tokens = x.flatten(2).mT
        x = x + self.attention(tokens, tokens, tokens, need_weights=False)[0].mT.reshape(x.shape)
        for stage in self.up:
            x = stage(torch.cat((F.interpolate(x, scale_factor=2), skipped.pop()), 1))
        return self.head(x)


def _step(model: nn.Module, images: Tensor, backend: str) -> Callable[[], None]:
    compiled = torch.compile(model, backend=backend, dynamic=False)

    def step() -> None:
        with torch.set_grad_enabled(model.training):
            result = compiled(images)
        if model.training:
            result.sum().backward()
            model.zero_grad()

    return step


def _milliseconds(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--train", action="store_true", help="time the backward pass too")
    parser.add_argument(
        "--models", nargs="+", choices=["resnet", "unet"], default=["resnet", "unet"]
    )
    args = parser.parse_args()
    print(f"bfloat16, on {torch.cuda.get_device_name()} with torch {torch.__version__}")
    for name in args.models:
        model, shape = (
            (ResNet(), (64, 3, 224, 224)) if name == "resnet" else (UNet(), (16, 3, 128, 128))
        )
        model.to("cuda", torch.bfloat16).train(args.train)
        images = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        steps = [_step(model, images, backend) for backend in ("inductor", "fusedk")]
        # They take turns, so they meet the same clocks. The first round compiles.
        rounds = [list(map(_milliseconds, steps)) for _ in range(1 + _ROUNDS)][1:]
        inductor, ours = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:8} inductor {inductor:.3f} ms  fusedk {ours:.3f} ms  {ours / inductor - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
