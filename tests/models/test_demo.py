"""`make demo`, on a tiny model that is made here: nothing is downloaded."""

import runpy
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support.zoo import VOCABULARY, ZOO

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_it_generates_eagers_tokens(tmp_path, monkeypatch, capsys, recorded):
    model, _ = ZOO["llama"].build("sdpa", "cpu")
    model.save_pretrained(tmp_path)
    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(tmp_path)

    flags = ["--model", str(tmp_path), "--prompt", "5 8 13", "--tokens", "6"]
    monkeypatch.setattr("sys.argv", [str(DEMO), *flags])
    runpy.run_path(str(DEMO), run_name="__main__")
    printed = capsys.readouterr().out
    assert any(step.op.name == "cache_write" for launch in recorded for step in launch.steps)
    assert "fusedk's tokens are the same as eager's." in printed
