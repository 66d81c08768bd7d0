"""A transformers model that decodes against a cache, which each step writes and advances."""

import torch
import transformers

from fusedk.cache_keyword import cache_keyword
from support.tensors import assert_agrees, tensors_in


def check_steps(t, model, batch, static=True, steps=4, prompt=6):
    """The logits of each step, and the cache after the last, agree with eager's."""
    ids = t.ints(model.config.vocab_size, batch, prompt + steps)
    kind = transformers.StaticCache if static else transformers.DynamicCache
    caches = [kind(config=model.config, **{"max_cache_len": 16} if static else {}) for _ in "ab"]
    keyword = cache_keyword(model)

    def step(tokens, cache):
        return model(tokens, **{keyword: cache}, use_cache=True).logits

    with torch.no_grad():
        for cache in caches:
            step(ids[:, :prompt], cache)
        for place in range(prompt, prompt + steps):
            token = ids[:, place : place + 1].clone()
            got = t.call(step, token, caches[0], fullgraph=False)
            assert_agrees(got, step(token, caches[1]), what=f"the logits at {place}")
    for got, wanted in zip(*map(tensors_in, caches), strict=True):
        assert_agrees(got, wanted, what="the cache")
