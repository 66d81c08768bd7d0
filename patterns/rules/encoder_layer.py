"""The fast path of `nn.TransformerEncoderLayer`, which is a single op.

The rule only writes it out. Later rules then find its norms, layers and attention.
"""

import math
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from fusedk.lowering.graph.nodes import aten
from fusedk.patterns.language import Call, call
from fusedk.patterns.matcher import rule
from fusedk.patterns.spellings import require_floats

_KEY_PADDING = 1  # The `mask_type` of a mask that is [batch, keys].


def _attend(layer: Call, x: Tensor) -> Tensor:
    heads, mask = layer["num_heads"], layer["mask"]
    projected = F.linear(x, layer["qkv_weight"], layer["qkv_bias"]).chunk(3, -1)
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in projected)
    scores = query / math.sqrt(layer["embed_dim"] // heads) @ key.transpose(-2, -1)
    if mask is not None:
        if layer["mask_type"] == _KEY_PADDING:
            mask = mask.unsqueeze(1).unsqueeze(1)
        # The fast path does not add a float mask: it hides every key whose entry is not zero.
        scores = scores.masked_fill(mask != 0, -math.inf)
    merged = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
    return F.linear(merged, layer["proj_weight"], layer["proj_bias"])


@rule(call(aten._transformer_encoder_layer_fwd.default, keep="layer"))
def write_out_encoder_layer(layer: Call) -> Tensor:
    x = layer["src"]
    require_floats(x)
    # On a GPU the fast path takes cuBLAS's GELU, which is the tanh approximation.
    gelu = partial(F.gelu, approximate="tanh" if x.is_cuda else "none")

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, layer["ffn_weight_1"], layer["ffn_bias_1"])
        hidden = gelu(hidden) if layer["use_gelu"] else F.relu(hidden)
        return F.linear(hidden, layer["ffn_weight_2"], layer["ffn_bias_2"])

    for n, block in ((1, partial(_attend, layer)), (2, feed_forward)):
        affine = (layer[f"norm_weight_{n}"], layer[f"norm_bias_{n}"], layer["eps"])
        if layer["norm_first"]:
            x = x + block(F.layer_norm(x, [layer["embed_dim"]], *affine))
        else:
            x = F.layer_norm(x + block(x), [layer["embed_dim"]], *affine)
    return x  # type: ignore[no-any-return]


WRITE_OUT = (write_out_encoder_layer,)
