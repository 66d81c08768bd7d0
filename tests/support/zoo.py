"""Tiny transformers models with random weights, and the number of sites in each.

Values are chosen so that a wrong rewrite shows: no parameter is all ones or zeros, attention is
far from uniform, epsilons are large, and windows and soft caps bite. Decoders' batches are padded
on the left, so that some queries see no key.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

BATCH, LENGTH, PADDING, VOCABULARY = 2, 13, 4, 101
EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")


def tokens(side="left", length=LENGTH, prefix=""):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[-1, slice(None, PADDING) if side == "left" else slice(-PADDING, None)] = 0
    ids = torch.randint(3, VOCABULARY, (BATCH, length)) * mask
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}


def encoder_tokens():
    return tokens("right")


def seq2seq_tokens():
    return tokens("right") | tokens("right", 7, "decoder_")


def images():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32)}


def speech():
    return {"input_features": torch.randn(BATCH, 16, 40)} | tokens("right", 7, "decoder_")


def tokens_with_three_positions():
    return tokens() | {"position_ids": torch.randint(0, 32, (3, BATCH, LENGTH))}


@torch.no_grad()
def randomise(model):
    """Draw every parameter anew, so that activations stay of order one."""
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            if "Norm" in type(module).__name__ and name == "weight":
                p.uniform_(0.5, 1.5)
            elif p.ndim == 1 or "bias" in name or isinstance(module, nn.Embedding):
                p.normal_(0.0, 0.3)
            else:
                convolves = isinstance(module, nn.Conv1d | nn.Conv2d)
                p.normal_(0.0, (p[0].numel() if convolves else p.shape[-1]) ** -0.5)
    return model.eval()


@dataclass(frozen=True)
class Architecture:
    name: str
    fields: dict
    sites: dict
    make_inputs: Callable = tokens

    def build(self, attention, device, dtype=torch.float32):
        """The model and its keyword arguments."""
        model_class = getattr(transformers, self.name)
        config = model_class.config_class(**self.fields, attn_implementation=attention)
        for field in EPSILONS:
            if hasattr(config, field):
                setattr(config, field, 1e-2)
        inputs = {
            name: x.to(device, dtype if x.is_floating_point() else None)
            for name, x in self.make_inputs().items()
        }
        return randomise(model_class(config)).to(device, dtype), inputs


TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
DENSE = TEXT | STACK | {"intermediate_size": 192, "max_position_embeddings": 64}
GROUPED = DENSE | {"num_key_value_heads": 2}
WINDOWED = GROUPED | {
    "sliding_window": 5,
    "layer_types": ["sliding_attention"],
    "head_dim": 64,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GPT = TEXT | {"n_embd": 128, "n_layer": 1, "n_head": 4, "n_positions": 64}
LATENT = DENSE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 0,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
}
T5 = TEXT | {"d_model": 128, "d_kv": 32, "d_ff": 192, "num_layers": 1, "num_heads": 4}
WHISPER = (
    TEXT
    | {"d_model": 128, "num_mel_bins": 16, "max_source_positions": 20, "decoder_start_token_id": 1}
    | {
        f"{half}_{field}": size
        for half in ("encoder", "decoder")
        for field, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 192))
    }
)
THREE_POSITIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}

# Each model has one layer: Dynamo takes a second or two to trace one.
DECODER = {"attention": 1, "kv_write": 2}
LLAMA = DECODER | {"linear": 8, "rmsnorm": 3, "rotary": 2, "gated_mlp": 1}
MIXTURE = DECODER | {"linear": 6, "rmsnorm": 3, "rotary": 2, "router": 1, "moe": 1}
MORE_NORMS = {"rmsnorm": 5}
PACKED = DECODER | {"linear": 5, "layernorm": 3}
ENCODER = {"linear": 7, "layernorm": 3, "attention": 1}
SEQ2SEQ = {"attention": 3, "kv_write": 4}

ZOO = {
    "llama": Architecture("LlamaForCausalLM", GROUPED, LLAMA),
    "mistral": Architecture("MistralForCausalLM", GROUPED | {"sliding_window": 5}, LLAMA),
    "qwen2": Architecture("Qwen2ForCausalLM", GROUPED, LLAMA),
    "qwen3": Architecture("Qwen3ForCausalLM", GROUPED | {"head_dim": 64}, LLAMA | MORE_NORMS),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        GROUPED | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
        MIXTURE | MORE_NORMS,
    ),
    "mixtral": Architecture("MixtralForCausalLM", GROUPED | EXPERTS, MIXTURE),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        WINDOWED | {"query_pre_attn_scalar": 48, "attn_logit_softcapping": 3.0},
        LLAMA | MORE_NORMS,
    ),
    "gemma3": Architecture(
        "Gemma3ForCausalLM", WINDOWED | {"num_key_value_heads": 1}, LLAMA | {"rmsnorm": 7}
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        WINDOWED | EXPERTS | {"intermediate_size": 16, "max_position_embeddings": 131072},
        MIXTURE,
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM", LATENT, LLAMA | MORE_NORMS | {"linear": 10, "router": 1, "moe": 1}
    ),
    "phi3": Architecture(
        "Phi3ForCausalLM", GROUPED | {"partial_rotary_factor": 0.75}, LLAMA | {"linear": 5}
    ),
    "olmo2": Architecture("Olmo2ForCausalLM", GROUPED, LLAMA | MORE_NORMS),
    "qwen2_vl": Architecture(
        "Qwen2VLTextModel",
        GROUPED | {"rope_parameters": THREE_POSITIONS},
        LLAMA | {"linear": 7},
        tokens_with_three_positions,
    ),
    "gptj": Architecture(
        "GPTJForCausalLM",
        GPT | {"rotary_dim": 16},
        DECODER | {"linear": 7, "layernorm": 2, "rotary": 2},
    ),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", DENSE, PACKED | {"rotary": 2}),
    "gpt2": Architecture("GPT2LMHeadModel", GPT, PACKED),
    "bloom": Architecture("BloomForCausalLM", TEXT | STACK, PACKED | {"layernorm": 4}),
    "xglm": Architecture(
        "XGLMForCausalLM", TEXT | STACK | {"ffn_dim": 192}, PACKED | {"linear": 7}
    ),
    "bert": Architecture("BertModel", DENSE, ENCODER, encoder_tokens),
    "roformer": Architecture(
        "RoFormerModel", DENSE, ENCODER | {"linear": 6, "rotary": 2}, encoder_tokens
    ),
    "vit": Architecture(
        "ViTModel",
        STACK | {"intermediate_size": 192, "image_size": 32, "patch_size": 8},
        ENCODER,
        images,
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        T5 | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
        SEQ2SEQ | {"linear": 19, "rmsnorm": 7, "gated_mlp": 2},
        seq2seq_tokens,
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        WHISPER | {"begin_suppress_tokens": None},
        SEQ2SEQ | {"linear": 17, "layernorm": 7},
        speech,
    ),
}
