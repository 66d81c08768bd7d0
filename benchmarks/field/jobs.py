"""The kinds of work that `workloads.py` applies to models, whose weights are random."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers as hf
from measure import Compile, twin
from steps import Job, tokens
from torch.utils import _pytree as pytree

BF16 = torch.bfloat16
Build = Callable[[], Any]


@cache
def once(build: Callable[..., Any], *args: Any) -> Any:
    torch.manual_seed(0)
    return build(*args)


def shared(build: Build) -> Any:
    """The one model of this process, with the seed set for its inputs."""
    model = once(build)
    torch.manual_seed(1)
    return model


def causal(config: str, dtype: torch.dtype = BF16, attention: str = "sdpa", **sizes: Any) -> Build:
    make = hf.AutoModelForCausalLM.from_config
    return lambda: make(
        getattr(hf, config)(**sizes), dtype=dtype, attn_implementation=attention
    ).eval()


def plain(name: str, dtype: torch.dtype = BF16, **sizes: Any) -> Build:
    def build() -> Any:
        cls = getattr(hf, name)
        return cls._from_config(cls.config_class(**sizes), dtype=dtype).eval()

    return build


def first_tensor(output: Any) -> torch.Tensor:
    return next(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))


def forward(
    build: Build,
    inputs: Callable[[], dict[str, Any]],
    compile_: Compile,
    autocast: bool = False,
    steps: int = 1,
) -> Job:
    model, remaining = compile_.adopt(shared(build))
    compiled, kwargs = remaining(model) if remaining else model, inputs()

    @torch.no_grad()
    def run() -> torch.Tensor:
        with torch.autocast("cuda", BF16, enabled=autocast):
            for _ in range(steps):
                output = compiled(**kwargs)
        return first_tensor(output)

    return Job(run, steps, kwargs["attention_mask"].bool() if "attention_mask" in kwargs else ...)


def prefill(build: Build, batch: int, length: int, compile_: Compile, steps: int = 1) -> Job:
    """A prompt's pass, to the logits of its last token."""
    fixed = {"use_cache": False, "logits_to_keep": 1}
    return forward(
        build, lambda: {"input_ids": tokens(batch, length), **fixed}, compile_, steps=steps
    )


@torch.no_grad()
def _filled_cache(
    build: Build, batch: int, context: int, slots: int
) -> tuple[Any, Callable[[], None]]:
    """The cache, and a function that undoes what decoding has done to it."""
    model = once(build)
    kv = hf.StaticCache(config=model.config, max_cache_len=slots)
    for part in tokens(batch, context).split(max(16, min(2048, 8192 // batch)), 1):
        model(part, past_key_values=kv, logits_to_keep=1)
    if batch <= 16 and any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")  # As `generate` does on a GPU.
    tensors, numbers = [], []
    for layer in kv.layers:
        for name, value in vars(layer).items():
            if type(value) is int:
                numbers.append((layer, name, value))
            elif name not in ("keys", "values") or getattr(layer, "is_sliding", False):
                tensors += [
                    (t, t.clone()) for t in pytree.tree_leaves(value) if isinstance(t, torch.Tensor)
                ]

    def reset() -> None:
        for tensor, saved in tensors:
            tensor.copy_(saved)
        for layer, name, value in numbers:
            setattr(layer, name, value)

    return kv, reset


def decode(
    build: Build,
    batch: int,
    compile_: Compile,
    context: int = 512,
    slots: int = 2048,
    new: int = 1,
    steps: int = 16,
) -> Job:
    """`new` tokens a step against a static cache of `slots`, `context` of them filled."""
    kv, reset = once(_filled_cache, build, batch, context, slots)
    model, remaining = compile_.adopt(shared(build))
    fed = [tokens(batch, new) for _ in range(steps)]

    def one(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=kv, use_cache=True).logits

    step = remaining(one) if remaining else one

    @torch.no_grad()
    def run() -> torch.Tensor:
        for token in fed:
            logits = step(token)
        return logits

    return Job(run, steps, reset=reset)


def generate(
    build: Build, batch: int, compile_: Compile, prompt: int = 256, new: int = 128, **search: Any
) -> Job:
    """`model.generate`, padded on the left and timed per new token. Only the prompt is compared."""
    model, remaining = compile_.adopt(twin(shared(build)))
    ids = tokens(batch, prompt)
    mask = (torch.arange(prompt) >= torch.linspace(0, prompt // 2, batch)[:, None]).long()
    search |= {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    if remaining and compile_.contender != "eager":
        backend = compile_.contender.partition("-")[0]
        search |= {
            "cache_implementation": "static",
            "compile_config": hf.CompileConfig(backend=backend),
        }
    return Job(lambda: model.generate(ids, attention_mask=mask, **search)[:, :prompt], new)


def train(
    build: Build, inputs: Callable[[], dict[str, Any]], compile_: Compile, autocast: bool = False
) -> Job:
    """Forward and backward, with no optimiser. The first trained matrix's gradient is compared."""
    model, remaining = compile_.adopt(shared(build).train())
    kwargs = inputs()

    def loss() -> torch.Tensor:
        first = first_tensor(model(**kwargs))
        return first if first.ndim == 0 else first.float().square().mean()

    compiled = remaining(loss) if remaining else loss
    watched = [
        p
        for name, p in model.named_parameters()
        if p.requires_grad and p.ndim == 2 and "emb" not in name and "wte" not in name
    ]

    def run() -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", BF16, enabled=autocast):
            value = compiled()
        value.backward()
        return next(p.grad for p in watched if p.grad is not None)

    return Job(run)


def labelled(batch: int, length: int, **more: Any) -> Callable[[], dict[str, Any]]:
    return lambda: {"input_ids": (ids := tokens(batch, length)), "labels": ids, **more}


def with_lora(build: Build, checkpoint: bool = False, dropout: float = 0.0) -> Build:
    """Rank 16 on every linear layer, in float32 as peft makes them."""

    def adapted() -> Any:
        import peft

        model = build()
        if checkpoint:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        settings = peft.LoraConfig(
            r=16,
            lora_alpha=16,
            lora_dropout=dropout,
            target_modules="all-linear",
            init_lora_weights=False,
        )
        return peft.get_peft_model(model, settings).eval()

    return adapted


def with_torchao(build: Build, config: str, **settings: Any) -> Build:
    def quantised() -> Any:
        from torchao import quantization

        model = build()
        quantization.quantize_(model.model, getattr(quantization, config)(**settings))
        return model

    return quantised


def diffusion(name: str, **sizes: Any) -> Build:
    def build() -> Any:
        import diffusers

        model = getattr(diffusers, name)(**sizes).eval()
        kept = set(model._keep_in_fp32_modules or ())  # As `from_pretrained` does.
        for path, weight in model.named_parameters():
            if kept.isdisjoint(path.split(".")):
                weight.data = weight.data.to(BF16)
        return model

    return build


def timm_model(name: str, dtype: torch.dtype = BF16) -> Build:
    def build() -> Any:
        import timm

        return timm.create_model(name).to(dtype).eval()

    return build


def noise(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype)
