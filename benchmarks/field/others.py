"""The kinds of work in `workloads.py`, on other models, to check that gains carry over."""

from functools import partial
from typing import Any

import torch
from jobs import (
    causal,
    decode,
    diffusion,
    forward,
    labelled,
    noise,
    plain,
    prefill,
    timm_model,
    train,
)
from measure import Workload
from steps import padded, tokens
from workloads import F32, images, latency

sd3 = diffusion(
    "SD3Transformer2DModel", num_layers=4, num_attention_heads=24, caption_projection_dim=1536
)
whisper = plain(
    "WhisperModel",
    d_model=1024,
    encoder_attention_heads=16,
    decoder_attention_heads=16,
    encoder_ffn_dim=4096,
    decoder_ffn_dim=4096,
)
deberta = plain(
    "DebertaV2Model",
    hidden_size=768,
    intermediate_size=3072,
    num_attention_heads=12,
    num_hidden_layers=4,
    relative_attention=True,
    position_buckets=256,
    pos_att_type=["p2c", "c2p"],
)
dinov2 = timm_model("vit_base_patch14_dinov2")
phi3 = causal("Phi3Config", num_hidden_layers=6)
pythia = causal(
    "GPTNeoXConfig",
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=16,
    num_hidden_layers=8,
)
olmo2 = causal(
    "Olmo2Config",
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=16,
    num_hidden_layers=8,
)
_QWEN2 = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 6}
_QWEN2 |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
qwen2 = causal("Qwen2Config", **_QWEN2)
olmoe = causal("OlmoeConfig", intermediate_size=1024, num_hidden_layers=3)
lfm2 = causal(
    "Lfm2Config",
    hidden_size=2048,
    num_hidden_layers=6,
    layer_types=["conv", "conv", "full_attention"] * 2,
)


def sd3_inputs() -> dict[str, Any]:
    """Two images of 768 x 768 pixels."""
    return {
        "hidden_states": noise(2, 16, 96, 96),
        "encoder_hidden_states": noise(2, 333, 4096),
        "pooled_projections": noise(2, 2048),
        "timestep": torch.tensor([500.0, 500.0]),
        "return_dict": False,
    }


def speech() -> dict[str, Any]:
    heard = noise(8, 80, 3000)
    return {"input_features": heard, "decoder_input_ids": tokens(8, 64), "use_cache": False}


def translation() -> dict[str, Any]:
    return padded(16, 256) | {"labels": tokens(16, 128), "use_cache": False}


t5_small = plain("T5ForConditionalGeneration", F32, num_layers=3, decoder_start_token_id=0)
WORKLOADS = {
    "decode-phi3": latency(partial(decode, phi3, 1), 3),
    "decode-pythia-b8": latency(partial(decode, pythia, 8), 4),
    "decode-olmo2-b48": latency(partial(decode, olmo2, 48, context=256, slots=512), 6),
    "decode-qwen2-b24": latency(partial(decode, qwen2, 24), 2),
    "decode-olmoe-b8": latency(partial(decode, olmoe, 8), 7),
    "decode-lfm2": latency(partial(decode, lfm2, 1), 2),
    "prefill-pythia": Workload(partial(prefill, pythia, 4, 1000), 2),
    "prefill-olmoe": Workload(partial(prefill, olmoe, 2, 1536), 4),
    "sd3": Workload(partial(forward, sd3, sd3_inputs), 3),
    "whisper": Workload(partial(forward, whisper, speech), 2),
    "deberta": Workload(partial(forward, deberta, lambda: padded(16, 512)), 3),
    "dinov2": Workload(partial(forward, dinov2, lambda: {"x": noise(16, 3, 518, 518)}), 2),
    "beit": Workload(partial(forward, timm_model("beit_base_patch16_224"), images(128)), 2),
    "convnext": Workload(partial(forward, timm_model("convnext_tiny"), images(128)), 3),
    "train-qwen2": Workload(partial(train, qwen2, labelled(2, 1024, use_cache=False)), 7),
    "train-t5": Workload(partial(train, t5_small, translation, autocast=True), 4),
}
