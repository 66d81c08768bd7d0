"""A gpt-oss decoder built from `fusedk.ops` alone, beside the transformers model.

Activations and the cache are float32, and weights bfloat16. The model is small and random.
"""

import torch
import transformers as hf
from torch import Tensor

from fusedk import ops
from fusedk.cache_keyword import cache_keyword

CONFIG = hf.GptOssConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    num_local_experts=16,
    num_experts_per_tok=4,
    sliding_window=8,
)
GATE = {"gate": "interleaved", "activation": "gelu_sigmoid", "limit": 7.0, "up_offset": 1.0}


def with_neighbours_paired(rows: Tensor, width: int) -> Tensor:
    """Transformers turns channel `i` of a head with `i + width / 2`; `fused_qkv`, neighbours."""
    return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)


class Layer:
    def __init__(self, config: hf.GptOssConfig, weights: dict[str, Tensor], index: int, slots: int):
        prefix, width = f"model.layers.{index}.", config.head_dim
        self.config = config
        self.weights = {name.removeprefix(prefix): x for name, x in weights.items()}
        self.qkv = []
        for part in ("weight", "bias"):
            q, k, v = (self.weights[f"self_attn.{name}_proj.{part}"] for name in "qkv")
            self.qkv.append(torch.cat([*(with_neighbours_paired(x, width) for x in (q, k)), v]))
        shape = (config.num_key_value_heads, slots, 2, width)
        self.cache = self.qkv[0].new_zeros(shape, dtype=torch.float32)
        self.window = config.sliding_window if "sliding" in config.layer_types[index] else 0
        rope = config.rope_parameters
        self.yarn = ops.yarn_parameters(
            width, rope["rope_theta"], rope["factor"], rope["original_max_position_embeddings"]
        )

    def attend(self, x: Tensor, past: int) -> None:
        w, heads = self.weights, self.config.num_attention_heads
        h = ops.rms_norm(x, w["input_layernorm.weight"], self.config.rms_norm_eps)
        query = ops.fused_qkv(h, *self.qkv, self.cache, heads, past, **self.yarn)
        query = query.unflatten(1, (heads, -1))
        h = ops.sink_attention(query, self.cache, w["self_attn.sinks"], past, self.window)
        ops.accumulate_linear(x, h, w["self_attn.o_proj.weight"], w["self_attn.o_proj.bias"])

    def mix(self, x: Tensor) -> None:
        """`ops.experts` does all that follows the routing in one call."""
        w = self.weights
        h = ops.rms_norm(x, w["post_attention_layernorm.weight"], self.config.rms_norm_eps)
        scores = ops.linear(h, w["mlp.router.weight"], w["mlp.router.bias"])
        shares, ids = ops.top_k_routing(scores, self.config.num_experts_per_tok)
        offsets, rank = ops.routing_metadata(ids, self.config.num_local_experts)
        h = ops.scatter_tokens(h, ids, offsets, rank)
        for name, gate in (("mlp.experts.gate_up_proj", GATE), ("mlp.experts.down_proj", {})):
            h = ops.expert_linear(h, offsets, w[name].mT, w[f"{name}_bias"], **gate)
        ops.combine_experts(x, h, shares, ids, offsets, rank)


class Decoder:
    def __init__(self, config: hf.GptOssConfig, weights: dict[str, Tensor], slots: int):
        self.config, self.weights, self.past = config, weights, 0
        self.layers = [Layer(config, weights, i, slots) for i in range(config.num_hidden_layers)]

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits after each of these tokens, which follow those of earlier calls."""
        x = ops.embedding(tokens, self.weights["model.embed_tokens.weight"], torch.float32)
        for layer in self.layers:
            layer.attend(x, self.past)
            layer.mix(x)
        self.past += len(tokens)
        x = ops.rms_norm(x, self.weights["model.norm.weight"], self.config.rms_norm_eps)
        return ops.linear(x, self.weights["lm_head.weight"])


@torch.no_grad()
def errors(prompt: int = 24, steps: int = 8) -> list[float]:
    """The relative error of the logits, for the prompt and then for each greedy step."""
    model = hf.AutoModelForCausalLM.from_config(CONFIG, experts_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.copy_(parameter.normal_(0, 0.1 if parameter.ndim > 1 else 1).bfloat16())
    weights = {name: x.bfloat16() for name, x in model.state_dict().items()}
    decoder, cache = Decoder(CONFIG, weights, prompt + steps), hf.DynamicCache(config=CONFIG)
    with_cache = {cache_keyword(model): cache}
    tokens, found = torch.randint(CONFIG.vocab_size, (prompt,), dtype=torch.int32), []
    for _ in range(1 + steps):
        ours, theirs = decoder(tokens), model(tokens[None], **with_cache).logits[0]
        found.append(float((ours - theirs).norm() / theirs.norm()))
        tokens = ours[-1:].argmax(-1).int()
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        prefill, *decode = errors()
    print(f"Relative error beside transformers: {prefill:.1e} in prefill,", end=" ")
    print(f"and at most {max(decode):.1e} in {len(decode)} decode steps.")
