"""Fine-tune a pretrained language model in eager and with each backend, and compare the losses.

    python benchmarks/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/finetune.py --untrained bert --batch 8 --length 256
    python benchmarks/finetune.py --untrained llama --batch 8 --length 256 --adapters qlora

An untrained BERT or GPT-2 has its published shape, and the Llama four of the 1B's layers.
Their tokens are the text's bytes. All runs see the same windows of Python's language reference,
under bfloat16 autocast, with AdamW and no dropout. With adapters, which have rank 16, the model is
frozen in bfloat16, or for QLoRA in 4-bit integers.
"""

import argparse
import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf
from yardstick import MODELS

_TEXT = "\n".join(topics.values())
_MASK, _MASKED_SHARE, _GROUP = 256, 0.15, 64


def curve(
    model: torch.nn.Module, batches: torch.Tensor, wrap: Callable[..., Any], rate: float
) -> torch.Tensor:
    loss_of = wrap(lambda ids, labels: model(ids, labels=labels, use_cache=False).loss)
    optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    losses = []
    for ids, labels in batches:
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = loss_of(ids, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def pretrained(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    config = hf.AutoConfig.from_pretrained(name)
    config.is_decoder = True  # An encoder such as BERT is made causal.
    model = hf.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    return model, torch.tensor(
        hf.AutoTokenizer.from_pretrained(name)(_TEXT, verbose=False).input_ids
    )


def untrained(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    kind = hf.AutoModelForMaskedLM if name == "bert" else hf.AutoModelForCausalLM
    is_llama = name == "llama"
    config = MODELS["llama-1b"](num_hidden_layers=4) if is_llama else hf.AutoConfig.for_model(name)
    return kind.from_config(config), torch.tensor(list(_TEXT.encode()))


class Int4Linear(torch.nn.Linear):
    """Rounded to nearest, with a scale for each group."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        groups = layer.weight.detach().unflatten(1, (-1, _GROUP))
        self.scales = torch.nn.Buffer(groups.abs().amax(-1, keepdim=True) / 7)
        numbers = (groups / self.scales + 8).round().byte().flatten(1)
        self.weight = torch.nn.Parameter(numbers[:, ::2] | numbers[:, 1::2] << 4, False)
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        numbers = torch.stack((self.weight & 15, self.weight >> 4), -1).to(self.scales.dtype) - 8
        weight = numbers.view(self.out_features, -1, _GROUP) * self.scales
        return torch.nn.functional.linear(x, weight.flatten(1), self.bias)


def with_adapters(model: Any, packs: bool) -> torch.nn.Module:
    import peft

    for name, layer in list(model.bfloat16().base_model.named_modules()):
        if packs and isinstance(layer, torch.nn.Linear):
            model.base_model.set_submodule(name, Int4Linear(layer))
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def with_labels(ids: torch.Tensor, masks: bool) -> torch.Tensor:
    """Each step's inputs and labels."""
    hidden = torch.rand(ids.shape) < _MASKED_SHARE
    pair = (ids.where(~hidden, _MASK), ids.where(hidden, -100)) if masks else (ids, ids)
    return torch.stack(pair, 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--untrained", choices=("bert", "gpt2", "llama"), help="in place of --model"
    )
    parser.add_argument("--adapters", choices=("lora", "qlora"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rate", type=float, default=5e-5)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, tokens = untrained(args.untrained) if args.untrained else pretrained(args.model)
    model = with_adapters(model, args.adapters == "qlora") if args.adapters else model
    windows = tokens.unfold(0, args.length, 1)
    ids = windows[torch.randint(len(windows), (args.steps, args.batch))]
    batches = with_labels(ids, masks=args.untrained == "bert").to(args.device)
    model.to(args.device).eval()

    eager = curve(copy.deepcopy(model), batches, lambda f: f, args.rate)
    print(f"eager's loss falls from {eager[0]:.3f} to {eager[-1]:.3f}")
    for backend in ("inductor", "fusedk"):
        losses = curve(copy.deepcopy(model), batches, torch.compile(backend=backend), args.rate)
        apart = (losses / eager - 1).abs()
        print(
            f"{backend} differs from it by {apart.mean():.1e} as a mean, {apart.max():.1e} at most"
        )


if __name__ == "__main__":
    main()
