"""The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, each a single op.

These rules only write them out. Later rules then find their norms, layers and attention.
"""

import math
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.graph.nodes import aten
from fusedk.patterns.language import Call, call
from fusedk.patterns.matcher import rule
from fusedk.patterns.spellings import item, require_floats

_KEY_PADDING = 1  # The `mask_type` of a mask that is [batch, keys].


def _attend(layer: Call, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    require_floats(query)
    weight, bias, mask = layer["qkv_weight"], layer["qkv_bias"], layer["mask"]
    if query is key is value:
        projected = list(F.linear(query, weight, bias).chunk(3, -1))
    else:
        projected = list(map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores = query / math.sqrt(layer["embed_dim"] // heads) @ key.transpose(-2, -1)
    if mask is not None:
        if layer["mask_type"] == _KEY_PADDING:
            mask = mask.unsqueeze(1).unsqueeze(1)
        # The fast path does not add a float mask: it hides every key whose entry is not zero.
        scores = scores.masked_fill(mask != 0, -math.inf)
    merged = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
    return F.linear(merged, layer["proj_weight"], layer["proj_bias"])


@rule(item(call(aten._native_multi_head_attention.default, keep="layer"), 0))
def write_out_attention(layer: Call) -> Tensor:
    return _attend(layer, layer["query"], layer["key"], layer["value"], layer["num_head"])


@rule(call(aten._transformer_encoder_layer_fwd.default, keep="layer"))
def write_out_encoder_layer(layer: Call) -> Tensor:
    x = layer["src"]
    # On a GPU the fast path takes cuBLAS's GELU, which is the tanh formula.
    gelu = partial(F.gelu, approximate="tanh" if x.is_cuda else "none")

    def attend(x: Tensor) -> Tensor:
        return _attend(layer, x, x, x, layer["num_heads"])

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, layer["ffn_weight_1"], layer["ffn_bias_1"])
        hidden = gelu(hidden) if layer["use_gelu"] else F.relu(hidden)
        return F.linear(hidden, layer["ffn_weight_2"], layer["ffn_bias_2"])

    for n, block in ((1, attend), (2, feed_forward)):
        affine = (layer[f"norm_weight_{n}"], layer[f"norm_bias_{n}"], layer["eps"])
        if layer["norm_first"]:
            x = x + block(F.layer_norm(x, [layer["embed_dim"]], *affine))
        else:
            x = F.layer_norm(x + block(x), [layer["embed_dim"]], *affine)
    return x  # type: ignore[no-any-return]


WRITE_OUT = (write_out_attention, write_out_encoder_layer)
