"""What people compile beyond `yardstick.py`, for `measure.py`. Large models have fewer layers."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import released
import torch
from jobs import (
    causal,
    decode,
    diffusion,
    forward,
    generate,
    labelled,
    noise,
    plain,
    prefill,
    timm_model,
    train,
    with_lora,
    with_torchao,
)
from measure import Compile, Workload
from steps import Job, padded
from yardstick import LLAMA_1B, LLAMA_8B

F32 = torch.float32
llama_1b = causal("LlamaConfig", **LLAMA_1B, max_position_embeddings=131072)
llama_8b = causal("LlamaConfig", **LLAMA_8B, num_hidden_layers=8, max_position_embeddings=131072)
qwen3_moe = causal("Qwen3MoeConfig", num_hidden_layers=4, head_dim=128)
_qwen3_5 = partial(
    causal,
    "Qwen3_5TextConfig",
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)
qwen3_5, qwen3_5_short = _qwen3_5(num_hidden_layers=8), _qwen3_5(num_hidden_layers=4)
nemotron_h = causal(
    "NemotronHConfig",
    hidden_size=3072,
    intermediate_size=12288,
    mamba_num_heads=112,
    use_mamba_kernels=False,
    layers_block_type=["mamba", "mlp", "mamba", "mlp", "mamba", "attention", "mlp"],
)
deepseek = causal(
    "DeepseekV3Config",
    hidden_size=2048,
    intermediate_size=11264,
    moe_intermediate_size=1408,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=16,
    n_routed_experts=64,
    n_shared_experts=2,
    num_experts_per_tok=6,
    n_group=8,
    topk_group=4,
    first_k_dense_replace=1,
    q_lora_rank=None,
    max_position_embeddings=8192,
)
gemma3 = causal(
    "Gemma3TextConfig",
    vocab_size=262144,
    hidden_size=1152,
    intermediate_size=6912,
    num_hidden_layers=12,
    num_attention_heads=4,
    num_key_value_heads=1,
    sliding_window=512,
)
gpt2 = causal("GPT2Config")
flux = diffusion("FluxTransformer2DModel", num_layers=2, num_single_layers=4)
wan = diffusion("WanTransformer3DModel", num_attention_heads=12, ffn_dim=8960, num_layers=4)
siglip = plain(
    "SiglipVisionModel",
    hidden_size=1152,
    intermediate_size=4304,
    num_hidden_layers=8,
    num_attention_heads=16,
    image_size=384,
    patch_size=14,
    vision_use_head=False,
)
t5_encoder = plain(
    "T5EncoderModel",
    d_model=4096,
    d_ff=10240,
    num_heads=64,
    num_layers=4,
    feed_forward_proj="gated-gelu",
)
modernbert = plain("ModernBertModel", num_hidden_layers=9)
minilm = plain(
    "BertModel", torch.float16, hidden_size=384, intermediate_size=1536, num_hidden_layers=6
)
gpt2_float32 = causal("GPT2Config", F32, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
llama_int4 = with_torchao(llama_8b, "Int4WeightOnlyConfig", int4_packing_format="tile_packed_to_4d")
llama_int8 = with_torchao(llama_8b, "Int8WeightOnlyConfig")
llama_float8 = with_torchao(llama_8b, "Float8DynamicActivationFloat8WeightConfig")


def flux_inputs() -> dict[str, Any]:
    """1024 x 1024 pixels and 512 text tokens."""
    ids = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))
    return {
        "hidden_states": noise(1, 4096, 64),
        "encoder_hidden_states": noise(1, 512, 4096),
        "pooled_projections": noise(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": ids,
        "txt_ids": torch.zeros(512, 3),
        "return_dict": False,
    }


def wan_inputs() -> dict[str, Any]:
    """17 frames of 480 x 832: 7,800 tokens."""
    return {
        "hidden_states": noise(1, 16, 5, 60, 104),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": noise(1, 512, 4096),
        "return_dict": False,
    }


def tf32(*args: Any) -> Job:
    torch.set_float32_matmul_precision("high")
    return forward(*args)


def images(batch: int, dtype: torch.dtype = torch.bfloat16) -> Any:
    return lambda: {"x": noise(batch, 3, 224, 224, dtype=dtype)}


def masked_lm() -> dict[str, Any]:
    inputs = padded(32, 512)
    return inputs | {"labels": inputs["input_ids"].masked_fill(torch.rand(32, 512) > 0.15, -100)}


def as_ampere(job: Any, compile_: Compile) -> Job:
    """fusedk plans as for an A100. Both sides keep this GPU's cuBLAS and cuDNN."""
    os.environ["FUSEDK_KERNELS"] = "ampere"
    return job(compile_)


def latency(job: Any, gib: float) -> Workload:
    return Workload(job, gib, graphs=True)


WORKLOADS = {
    # Serving sizes
    "decode-8b-b32": latency(partial(decode, llama_8b, 32, context=1024), 11),
    "decode-8b-b128": latency(partial(decode, llama_8b, 128, context=512, slots=1024), 18),
    "decode-1b-32k": latency(partial(decode, llama_1b, 1, context=30720, slots=32768), 8),
    "decode-1b-draft": latency(partial(decode, llama_1b, 4, new=6), 4),
    "decode-moe-b32": latency(partial(decode, qwen3_moe, 32), 10),
    "prefill-1b-128": latency(partial(prefill, llama_1b, 1, 128, steps=8), 3),
    "generate-1b": Workload(partial(generate, llama_1b, 1), 3),
    "generate-1b-sampled": Workload(
        partial(generate, llama_1b, 8, do_sample=True, temperature=0.7, top_p=0.9, top_k=50), 4
    ),
    # Other architectures
    "decode-gemma3": latency(partial(decode, gemma3, 1, context=1024), 2),
    "decode-gpt2": latency(partial(decode, gpt2, 1, slots=1024), 1),
    "decode-qwen3.5": latency(partial(decode, qwen3_5, 1), 3),
    "decode-nemotron-h": latency(partial(decode, nemotron_h, 1), 7),
    "decode-deepseek": latency(partial(decode, deepseek, 1, context=2048, slots=4096), 7),
    "prefill-qwen3.5": Workload(partial(prefill, qwen3_5_short, 2, 1024), 3),
    "prefill-nemotron-h": Workload(partial(prefill, nemotron_h, 1, 1024), 16),
    "prefill-deepseek": Workload(partial(prefill, deepseek, 2, 4096), 8),
    # Adapted and quantised
    "decode-1b-lora": latency(partial(decode, with_lora(llama_1b), 1), 3),
    "decode-8b-int4": latency(partial(decode, llama_int4, 1), 6),
    "decode-8b-int8": latency(partial(decode, llama_int8, 1), 6),
    "prefill-8b-float8": Workload(partial(prefill, llama_float8, 2, 2048), 7),
    # Diffusion, vision and encoders
    "flux": Workload(partial(forward, flux, flux_inputs), 6),
    "wan": Workload(partial(forward, wan, wan_inputs), 3),
    "vit-large": Workload(partial(forward, timm_model("vit_large_patch16_224"), images(128)), 2),
    "swin": Workload(partial(forward, timm_model("swin_tiny_patch4_window7_224"), images(256)), 3),
    "siglip": Workload(
        partial(forward, siglip, lambda: {"pixel_values": noise(32, 3, 384, 384)}), 2
    ),
    "t5-encoder": Workload(partial(forward, t5_encoder, lambda: padded(8, 512)), 4),
    "modernbert": Workload(partial(forward, modernbert, lambda: padded(16, 2048)), 2),
    "minilm": latency(partial(forward, minilm, lambda: padded(32, 128), steps=8), 1),
    "bert-float32": Workload(partial(forward, plain("BertModel", F32), lambda: padded(32, 256)), 2),
    "bert-tf32": Workload(partial(tf32, plain("BertModel", F32), lambda: padded(32, 256)), 2),
    "bert-autocast": Workload(
        partial(forward, plain("BertModel", F32), lambda: padded(32, 256), autocast=True), 2
    ),
    # Training as people run it
    "train-lora": Workload(
        partial(train, with_lora(llama_8b), labelled(2, 2048, use_cache=False), autocast=True), 26
    ),
    "train-gpt2": Workload(
        partial(train, gpt2_float32, labelled(12, 1024, use_cache=False), autocast=True), 16
    ),
    "train-bert": Workload(
        partial(train, plain("BertForMaskedLM", F32), masked_lm, autocast=True), 11
    ),
    "train-vit": Workload(
        partial(train, timm_model("vit_base_patch16_224", F32), images(128, F32), autocast=True), 11
    ),
    "train-1b-short": Workload(partial(train, llama_1b, labelled(1, 512, use_cache=False)), 7),
    "train-qwen3.5": Workload(
        partial(train, qwen3_5_short, labelled(2, 1024, use_cache=False)), 12
    ),
}
for name in (
    "generate-1b",
    "generate-1b-sampled",
    "prefill-qwen3.5",
    "prefill-nemotron-h",
    "train-qwen3.5",
    "decode-1b-lora",
    "decode-8b-int4",
    "decode-8b-int8",
    "prefill-8b-float8",
):
    WORKLOADS[name].optimize = True
for name in ("decode-llama-1b", "decode-1b-draft", "prefill-llama-1b", "prefill-bert"):
    base = (WORKLOADS | released.WORKLOADS)[name]
    WORKLOADS[f"{name}+ampere"] = replace(base, job=partial(as_ampere, base.job))
