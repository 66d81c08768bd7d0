"""Small models of each family of linear attention."""

import transformers as hf

from support.zoo import GROUPED

DELTA = GROUPED | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
MODELS = {
    "Qwen3_5TextConfig": DELTA
    | {
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
    "KimiLinearConfig": DELTA
    | {
        "num_key_value_heads": 4,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "mlp_layer_types": ["dense", "dense"],
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    },
    "NemotronHConfig": GROUPED
    | {
        "layers_block_type": ["mamba", "attention"],
        "num_hidden_layers": 2,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
}


def hybrid(name):
    config = getattr(hf, name)(**MODELS[name], initializer_range=0.1)
    return hf.AutoModelForCausalLM.from_config(config).eval()
