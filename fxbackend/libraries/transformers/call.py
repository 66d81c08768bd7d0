"""One call of `generate` on fusedk's loop, from where transformers has prepared its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from fusedk.compiled_methods import Compiler
from fusedk.generation import loop
from fusedk.generation.cache import Cache, Pool, capacity_for
from fusedk.generation.sampling import Stage, next_tokens
from fusedk.generation.unguarded import Repeated
from fusedk.libraries.transformers.checks import Traits, is_plain_layer, require
from fusedk.libraries.transformers.choosing import Stopping, stages_for
from fusedk.libraries.transformers.step import advance
from fusedk.lowering.graph.sizes import steady_sizes
from fusedk.lowering.torch_internals import mark_varying
from fusedk.progress import shown_if_slow

# Beyond this, a cache that keeps only its window saves more memory than the loop is worth.
_LONGEST_WITH_WINDOW = 8192
_TRACING = RLock()


class Functions:
    """The compiled functions of one model."""

    def __init__(self, compiler: Compiler) -> None:
        self.prefill = compiler.without_cuda_graphs()(advance)
        self.step = compiler(advance)
        remainder = compiler.options.get("remainder", "inductor")
        self._compile_sampler = Compiler({"remainder": remainder, "strict": False})
        self._samplers: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def sampler(self, stages: Sequence[Stage], samples: bool) -> Callable[..., Tensor]:
        key = (*map(type, stages), samples)
        if key not in self._samplers:
            self._samplers[key] = self._compile_sampler(next_tokens)
        return self._samplers[key]


@dataclass
class Engine:
    """What lasts from call to call."""

    functions: Functions
    traits: Traits
    pool: Pool = field(default_factory=Pool)
    traced: set[tuple[bool, bool]] = field(default_factory=set)


class Call:
    """Raises `UnsuitedError` when it is made, and has then changed nothing."""

    def __init__(
        self,
        model: Any,
        engine: Engine,
        ids: Tensor,
        processors: Any,
        criteria: Sequence[Any],
        config: Any,
        given: dict[str, Any],
    ) -> None:
        self._model, self._engine, self._config = model, engine, config
        self._ids, self._processors = ids, processors
        self._mask = given.pop("attention_mask", None)
        self._positions = given.pop("position_ids", None)
        self._their_cache = given.pop(engine.traits.keywords.cache, None)
        self._stopping = Stopping(criteria, config._pad_token_tensor, ids.device)
        self._check(given)
        self._cached = self._their_cache.get_seq_length()
        self._check_cache()

        returns = config.return_dict_in_generate
        self._scores: Any = () if returns and config.output_scores else None
        self._logits: Any = () if returns and config.output_logits else None
        on_host = self._scores is not None or self._logits is not None
        self._stages = None if on_host else stages_for(processors, ids, engine.traits.vocabulary)
        self._length = ids.shape[1]  # With the tokens of the steps that are queued.
        self._history = ids  # Kept up only for processors and criteria that read it.
        self._status: Tensor | None = None
        self._advance: Callable[..., Tensor] = engine.functions.step

    def _check(self, given: dict[str, Any]) -> None:
        ids, mode = self._ids, self._config.get_generation_mode().value
        require(mode in ("greedy_search", "sample"), f"the search is {mode}")
        require(given.pop("use_cache", None), "use_cache is off")
        given.pop("logits_to_keep", None)
        others = [name for name, value in given.items() if value is not None]
        require(not others, f"the model also gets {', '.join(others)}")
        require(self._config.prefill_chunk_size is None, "the prompt is read in chunks")
        require(self._stopping.length is not None, "the length has no limit")
        require(ids.device == self._model.device, "the prompt is on another device")
        require(ids.ndim == 2 and ids.numel() and ids.dtype == torch.int64, "the prompt is unusual")
        for x in (self._mask, self._positions):
            fits = x is None or (x.shape in (ids.shape, ids[:1].shape) and x.device == ids.device)
            require(fits, "the mask or the positions do not match the prompt")
        require(type(self._their_cache) is hf.DynamicCache, "the cache is not the default kind")
        most = max(_LONGEST_WITH_WINDOW, self._engine.traits.window or 0)
        is_short = self._engine.traits.window is None or (self._stopping.length or 0) <= most
        require(is_short, "a cache that keeps only its window is much smaller")

    def _check_cache(self) -> None:
        cache, cached = self._their_cache, self._cached
        is_plain = not cache.offloading and all(map(is_plain_layer, cache.layers))
        require(is_plain, "the cache is not the default kind")
        if cached:
            has_prompt = self._mask is not None or self._positions is not None
            require(has_prompt and cached < self._ids.shape[1], "the prompt is not all there")
            shapes = [(len(self._ids), x.shape[1], cached, x.shape[3]) for x in self._like]
            whole = [x.shape for x in _states_of(cache)] == shapes
            require(whole, "the cache has dropped some of its tokens, or has another batch")

    @property
    def _like(self) -> list[Tensor]:
        return self._engine.traits.states

    def run(self, streamer: Any, cache_is_kept: bool) -> Any:
        ids, config = self._ids, self._config
        steps = max((self._stopping.length or 0) - ids.shape[1], 1)
        self._most_slots = ids.shape[1] + steps - 1
        runs_ahead = self._stages is not None and self._stopping.may_run_ahead
        lag = loop.LAG.get(ids.device.type, 0) if runs_ahead else 0
        # A user's own code could change the model between two steps.
        is_stock = streamer is None or type(streamer).__module__.startswith("transformers.")
        if runs_ahead and is_stock:
            self._advance = Repeated(self._advance)
        if streamer is not None:
            streamer.put(ids.cpu())
        capacity = capacity_for(ids.shape[1], self._most_slots)
        with self._engine.pool.lend(self._like, len(ids), capacity) as cache:
            self._load(cache)
            emit = None if streamer is None else streamer.put
            new = loop.run_steps(lambda: self._step(cache), steps, lag, emit)
            sequences = torch.cat((ids, new), 1)
            if cache_is_kept or config.return_dict_in_generate:
                self._store(cache, sequences.shape[1] - 1)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        kept = {self._engine.traits.keywords.cache: self._their_cache}
        output = hf.generation.GenerateDecoderOnlyOutput
        return output(sequences=sequences, scores=self._scores, logits=self._logits, **kept)

    def _load(self, cache: Cache) -> None:
        if self._mask is not None:
            cache.mask[:, : self._ids.shape[1]] = self._mask
        if self._cached:
            for ours, theirs in zip(cache.states, _states_of(self._their_cache), strict=True):
                ours[:, :, : self._cached] = theirs
            cache.length.fill_(self._cached)

    def _store(self, cache: Cache, length: int) -> None:
        new = [x[:, :, self._cached : length] for x in cache.states]
        for layer, pair in enumerate(zip(new[::2], new[1::2], strict=True)):
            self._their_cache.update(*pair, layer)

    def _step(self, cache: Cache) -> Tensor:
        kind = (self._status is None, len(self._ids) == 1)  # Each has a graph of its own.
        if kind in self._engine.traced:
            return self._next_status(cache)
        # Without the lock, each thread would trace it.
        with _TRACING, shown_if_slow(f"fusedk is tracing {type(self._model).__name__}"):
            status = self._next_status(cache)
        self._engine.traced.add(kind)
        return status

    def _next_status(self, cache: Cache) -> Tensor:
        logits = mark_varying(self._next_logits(cache), 0)
        stages, choose = self._stages, next_tokens
        if stages is None:
            stages, logits = [], self._processed(logits)
        else:
            choose = self._engine.functions.sampler(stages, self._config.do_sample)
        noise = None
        if self._config.do_sample:
            noise = mark_varying(logits.new_empty(logits.shape, dtype=torch.float32), 0)
            noise.exponential_()
        last = self._ids.new_ones(3, len(logits)) if self._status is None else self._status
        ending = self._stopping.ending
        status = choose(logits, stages, cache.length, noise, mark_varying(last, 1), ending)
        if self._stages is None or self._stopping.others:
            self._history = torch.cat((self._history, status[0, :, None]), 1)
        for criterion in self._stopping.others:
            status[1] *= torch.as_tensor(criterion(self._history, self._scores)).logical_not()
        self._status, self._length = status, self._length + 1
        return status

    def _next_logits(self, cache: Cache) -> Tensor:
        functions, keywords = self._engine.functions, self._engine.traits.keywords
        if self._status is None:
            slots = torch.arange(self._ids.shape[1], device=self._ids.device)
            positions = (slots if self._positions is None else self._positions).expand_as(self._ids)
            fresh = (_own_copy(x[:, self._cached :]) for x in (self._ids, positions))
            return functions.prefill(self._model, keywords, cache, *fresh)
        if self._length > cache.capacity:
            cache.grow(capacity_for(self._length, self._most_slots))
            if isinstance(self._advance, Repeated):
                self._advance = Repeated(functions.step)
        tokens = mark_varying(self._status[0, :, None].detach(), 0)
        with steady_sizes():
            return self._advance(self._model, keywords, cache, tokens, None)

    def _processed(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        scores: Tensor = self._processors(self._history, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)
        return scores


def _own_copy(x: Tensor) -> Tensor:
    return mark_varying(x.clone(memory_format=torch.contiguous_format), 0, 1)


def _states_of(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]
