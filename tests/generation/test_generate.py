"""`generate` of an optimised model gives what that of the plain model gives."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._dynamo.utils import counters

import fusedk
from fusedk.cache_keyword import cache_keyword
from fusedk.generation import loop
from support.tensors import tensors_in
from support.zoo import GROUPED, VOCABULARY, ZOO, Architecture

LLAMA = Architecture("LlamaForCausalLM", GROUPED | {"max_position_embeddings": 1024}, {})
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02}


class Pair:
    """A model, and a copy that is optimised."""

    def __init__(self, architecture, device, caplog, attention="sdpa", **settings):
        self.plain, self.inputs = architecture.build(attention, device)
        self.fast = fusedk.optimize(copy.deepcopy(self.plain), **settings)
        self._log = caplog
        caplog.set_level(logging.INFO, "fusedk")

    def generate(self, inputs=None, make=dict, **settings):
        """Both results. `make` gives each call the settings that it may change."""
        self._log.clear()
        results = []
        for model in (self.fast, self.plain):
            torch.manual_seed(1)
            given = (inputs or self.inputs) | {"max_new_tokens": 12} | settings | make()
            results.append(model.generate(**given))
        return results

    def check(self, *args, stock=None, **settings):
        got, wanted = self.generate(*args, **settings)
        assert got.tolist() == wanted.tolist()
        assert [stock in x for x in self.reasons] == ([True] if stock else [])
        return got

    @property
    def reasons(self):
        return [x for x in self._log.messages if "stock loop" in x]


@pytest.fixture(autouse=True)
def running_ahead(monkeypatch):
    monkeypatch.setitem(loop.LAG, "cpu", 2)
    counters.clear()


@pytest.fixture
def llama(device, caplog):
    """Nothing is compiled, so that many cases of the loop's logic can be tried."""
    with torch.compiler.set_stance("force_eager"):
        yield Pair(LLAMA, device, caplog)


@cache
def tokenizer():
    # The criterion for stop strings needs the word "abcdef".
    vocabulary = {"abcdef" if n == 1 else f"w{n}x": n for n in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w0x"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0x", padding_side="left")


def other_inputs(inputs):
    return {name: torch.cat((x, x[:1]))[:, 2:] for name, x in inputs.items()}


def test_new_lengths_batches_and_settings_trace_nothing(device, caplog, recorded):
    pair = Pair(LLAMA, device, caplog)
    pair.check(**SAMPLING, repetition_penalty=1.3)
    assert counters["stats"]["unique_graphs"] == 3  # The prompt, the step and the sampler.
    others = SAMPLING | {"temperature": 1.2, "top_p": 0.7, "repetition_penalty": 1.1}
    pair.check(other_inputs(pair.inputs), **others, max_new_tokens=400, eos_token_id=[VOCABULARY])
    assert counters["stats"]["unique_graphs"] == 3
    ran = {step.op.name for launch in recorded for step in launch.steps}
    assert ran >= {"attention", "cache_write", "gated_linear"}


@pytest.mark.parametrize(
    ("name", "attention", "stock"),
    [
        *((name, "sdpa", None) for name in ("mistral", "qwen2", "qwen3", "olmo2", "gemma3")),
        *((name, "sdpa", None) for name in ("qwen3_moe", "mixtral", "deepseek_v3")),
        *((name, "sdpa", None) for name in ("gpt2", "gpt_neox")),
        *((name, "eager", None) for name in ("llama", "gemma2", "gpt_oss", "gptj", "xglm")),
        ("phi3", "sdpa", "its own prepare_inputs"),
        ("t5", "eager", "it has an encoder"),
    ],
)
def test_the_zoo(device, caplog, name, attention, stock):
    with torch.compiler.set_stance("force_eager"):
        pair = Pair(ZOO[name], device, caplog, attention)
        inputs = {key: x for key, x in pair.inputs.items() if "decoder" not in key}
        pair.check(inputs, min_new_tokens=12, stock=stock)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 1},
        {"eos_token_id": list(range(0, VOCABULARY, 4)), "pad_token_id": 7},
        {"eos_token_id": list(range(60)), "min_new_tokens": 5},
        {"eos_token_id": None},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [7, 8]]},
        {"do_sample": True, "typical_p": 0.5, "num_return_sequences": 2},
        {"generation_config": hf.GenerationConfig(do_sample=True, top_k=3)},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9 + len(ids)]},
        {"guidance_scale": 2.0},
        {"attention_mask": None},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_settings(llama, settings):
    llama.check(**settings)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"use_cache": False}, "use_cache is off"),
        ({"cache_implementation": "static"}, "cache_implementation is set"),
        ({"prefill_chunk_size": 4}, "in chunks"),
        ({"output_hidden_states": True}, "also gets output_hidden_states"),
    ],
    ids=str,
)
def test_settings_for_the_stock_loop(llama, settings, reason):
    llama.check(**settings, stock=reason)


def test_one_row_with_a_draft_or_embeddings(llama):
    ids = llama.inputs["input_ids"][:1]
    llama.check({"inputs": ids}, assistant_model=llama.plain, stock="assistant_model")
    llama.check({"inputs": ids}, prompt_lookup_num_tokens=2, stock="assisted")
    embeddings = llama.plain.get_input_embeddings()(ids)
    llama.check({"inputs_embeds": embeddings}, stock="inputs_embeds")
    with pytest.raises(ValueError, match="temperatrue"):
        llama.fast.generate(ids, temperatrue=0.5)


def test_a_streamer_gets_no_surplus(llama):
    class Recorder(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    streamers = [Recorder(), Recorder()]
    ends, unused = {"eos_token_id": list(range(0, VOCABULARY, 3))}, iter(streamers)
    tokens = llama.check(make=lambda: {"streamer": next(unused)}, **ends)
    assert streamers[0] == streamers[1] and 13 < tokens.shape[1] < 25


def test_stop_strings_and_a_pipeline(llama):
    plain = llama.check()
    words = [f"w{token}x" for token in plain[:, 16].tolist()]
    assert llama.check(stop_strings=words, tokenizer=tokenizer()).shape[1] <= 17
    texts = [
        hf.pipeline("text-generation", model, tokenizer=tokenizer(), device=model.device)(
            ["w5x w8x", "w3x w4x w9x"], batch_size=2, max_new_tokens=6, do_sample=False
        )
        for model in (llama.fast, llama.plain)
    ]
    assert texts[0] == texts[1] and not llama.reasons


def test_a_users_criterion_sees_no_surplus(llama):
    lengths = []

    def criterion(ids, scores):
        lengths.append(ids.shape[1])
        return ids.new_full(ids.shape[:1], ids.shape[1] == 16).bool()

    llama.check(stopping_criteria=hf.StoppingCriteriaList([criterion]), min_new_tokens=9)
    assert lengths == [14, 15, 16] * 2


@pytest.mark.parametrize("outputs", [{}, {"output_scores": True, "output_logits": True}], ids=str)
def test_a_cache_is_returned_and_passed_in_again(llama, outputs):
    inputs = {name: x[:1] for name, x in llama.inputs.items()}
    settings = outputs | {"return_dict_in_generate": True, "eos_token_id": list(range(0, 99, 4))}
    keyword = cache_keyword(llama.plain)
    got, wanted = llama.generate(inputs, **settings)
    ids = torch.cat((wanted.sequences, inputs["input_ids"][:, :3]), 1)
    caches = iter([got[keyword], wanted[keyword]])
    second = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    later = llama.generate(second, lambda: {keyword: next(caches)}, **settings)
    for ours, theirs in ((got, wanted), later):
        assert ours.keys() == theirs.keys() and not llama.reasons
        for name in ours:
            torch.testing.assert_close(tensors_in(ours[name]), tensors_in(theirs[name]))


def test_a_model_that_fails_the_trial_says_why(llama):
    def by_slots(_, args, kwargs):
        """As ALiBi would, if it took its distances from the end of the mask."""
        if (mask := kwargs["attention_mask"]) is not None:
            return args, kwargs | {"position_ids": kwargs["position_ids"] * mask.shape[-1]}

    for model in (llama.fast, llama.plain):
        model.model.register_forward_pre_hook(by_slots, with_kwargs=True)
    llama.check(stock="its logits differ")


def test_it_survives_an_interruption_and_nan(llama):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llama.fast.generate(**llama.inputs, max_new_tokens=4, stopping_criteria=[interrupt])
    llama.check()
    weight = llama.fast.model.layers[0].self_attn.v_proj.weight.data
    saved = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="NaN"):
        llama.fast.generate(**llama.inputs, max_new_tokens=12, do_sample=True)
    llama.fast.generate(**llama.inputs, max_new_tokens=40)
    weight.copy_(saved)
    llama.check()


def test_threads_share_no_cache(llama):
    prompts = [llama.inputs["input_ids"][:1].roll(n, 1) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        got, wanted = (
            list(
                pool.map(lambda ids, m=model: m.generate(ids, max_new_tokens=20).tolist(), prompts)
            )
            for model in (llama.fast, llama.plain)
        )
    assert got == wanted
    assert torch._dynamo.config.assume_static_by_default


def test_the_model_may_be_cast_or_called_in_inference_mode(llama):
    with torch.inference_mode():
        llama.check()
    llama.check()
    llama.fast.double(), llama.plain.double()
    llama.check()


def test_the_report_has_the_step_and_the_reason_for_the_stock_loop(device, caplog):
    pair = Pair(LLAMA, device, caplog)
    explain = fusedk.explain_with(gpu="h100")
    pair.fast.bfloat16()
    data = explain(pair.fast.generate, **pair.inputs, min_new_tokens=3, max_new_tokens=3).to_dict()
    assert (data["graphs"], data["graph_breaks"], data["remarks"]) == (3, [], [])
    assert len(data["layer"]["launches"]) >= 5
    data = explain(pair.fast.generate, **pair.inputs, max_new_tokens=1, num_beams=2).to_dict()
    assert data["remarks"] == ["generate ran the stock loop: the search is beam_search"]
