"""An optimised model, driven by the libraries that people use. None is a dependency of fusedk's."""

import copy

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch._dynamo.utils import counters

import fusedk
from support.zoo import VOCABULARY, ZOO


@pytest.fixture
def check():
    """`use(model)` gives the same for a model and for an optimised copy, which is compiled."""

    def check(model, use, optimize=fusedk.optimize):
        fast = optimize(copy.deepcopy(model))
        counters.clear()
        results = []
        for each in (model, fast):
            torch.manual_seed(0)
            results.append(use(each))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert counters["stats"]["unique_graphs"] and not counters["graph_break"]

    return check


def test_trainer(check, device, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(3, VOCABULARY, (6, 9))]
    settings = {"per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    arguments = hf.TrainingArguments(tmp_path, use_cpu=device == "cpu", max_steps=3, **settings)

    def train(model):
        hf.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict()

    check(ZOO["llama"].build("sdpa", device)[0], train)


def test_accelerate(check, device):
    accelerate = pytest.importorskip("accelerate")
    x = torch.randn(4, 8, device=device)

    def step(model):
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        model = accelerator.prepare(model)
        accelerator.backward(model(x).square().sum())
        return [weight.grad for weight in accelerator.unwrap_model(model).parameters()]

    check(torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Linear(8, 8)), step)


def test_peft(check, device):
    peft = pytest.importorskip("peft")
    model, inputs = ZOO["llama"].build("sdpa", device)
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")

    def with_and_without(model):
        adapted = model.generate(**inputs, max_new_tokens=6)
        with model.disable_adapter():
            return adapted, model.generate(**inputs, max_new_tokens=6)

    adapted = peft.get_peft_model(model, config).eval()
    check(adapted, with_and_without, lambda x: fusedk.optimize(x, options={"remainder": "aten"}))


def test_sentence_transformers(check, device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    ZOO["bert"].build("sdpa", "cpu")[0].save_pretrained(tmp_path)
    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=numbers, pad_token="0").save_pretrained(tmp_path)

    def optimize(encoder):
        fusedk.optimize(encoder.transformers_model)
        return encoder

    encoder = library.SentenceTransformer(str(tmp_path), device=device)
    check(encoder, lambda x: x.encode(["5 8 13", "21 34"], convert_to_tensor=True), optimize)


def test_a_diffusers_pipeline(check, device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8}
    pipeline = diffusers.DiTPipeline(
        diffusers.DiTTransformer2DModel(num_layers=1, out_channels=8, **sizes).eval(),
        diffusers.AutoencoderKL().eval(),
        diffusers.DDIMScheduler(),
    ).to(device)

    def optimize(pipeline):
        fusedk.optimize(pipeline.transformer)
        return pipeline

    check(pipeline, lambda x: x([1], num_inference_steps=2, output_type="np").images, optimize)
