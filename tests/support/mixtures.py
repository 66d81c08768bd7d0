"""The ways in which models spell routed experts."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # Registers its grouped product.
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP


def gpt_oss_block(implementation):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_local_experts": 8}
    block = GptOssMLP(transformers.GptOssConfig(**sizes, experts_implementation=implementation))
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return block.eval().requires_grad_(False)


def halves(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def clamped(h, limit=1.0):
    gate, up = h[..., ::2].clamp(max=limit), h[..., 1::2].clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def by_einsum(x, ids, weights, up, down, up_bias=None, down_bias=None, gate=halves):
    h = torch.einsum("...koc,...c->...ko", up[ids], x)
    h = gate(h if up_bias is None else h + up_bias[ids])
    z = torch.einsum("...kco,...ko->...kc", down[ids], h)
    if down_bias is not None:
        z += down_bias[ids]
    return torch.einsum("...kc,...k->...c", z, weights)


def by_matmul(x, ids, weights, up, down, gate=halves):
    h = gate((up[ids] @ x[..., None, :, None]).squeeze(-1))
    z = (h.unsqueeze(-2) @ down[ids].mT)[..., 0, :]
    return (weights[..., None] * z).sum(-2)


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


def by_index_copy(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows)


def weighted_first(z, order, weights, unsort=by_inverse):
    z = z * weights.flatten()[order].unsqueeze(-1)
    return unsort(z, order).view(*weights.shape, -1).sum(1)


def unsorted_first(z, order, weights, unsort=by_index_copy):
    return (unsort(z, order).view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(1)


def by_sorting(x, ids, weights, up, down, gate=halves, bins=0, combine=weighted_first):
    product, count = torch.ops.transformers.grouped_mm_fallback, len(up)
    ordered, order = ids.flatten().sort()
    ends = torch.histc(ordered.float(), count, 0, count - 1 + bins).cumsum(0, dtype=torch.int32)
    strays = (ordered >= count).unsqueeze(-1)
    h = gate(product(x[order // ids.shape[1]], up.mT, ends))
    return combine(product(h, down.mT, ends).masked_fill(strays, 0), order, weights)
