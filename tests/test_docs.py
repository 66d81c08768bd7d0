"""The manual's examples run, and its links, length and op reference are true."""

import inspect
import logging
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusedk
from fusedk.registry import USER_RULES
from support.zoo import GROUPED, Architecture

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RAISING = re.compile(r"(?m)^(\S.*)  # Raises (\w+).*")


def blocks(text, kind):
    return re.findall(rf"(?ms)^```{kind}\n(.*?)^```", text)


def given_to(section):
    """The names that examples take for granted."""
    names = {"torch": torch, "F": F, "fusedk": fusedk}
    if "transformers" in section and re.search(r"\.generate\(|labels=ids", section):
        model, inputs = Architecture("LlamaForCausalLM", GROUPED, {}).build("sdpa", "cpu")
        return names | {"model": model, "inputs": inputs, "ids": inputs["input_ids"]}
    return names | {"model": torch.nn.Linear(8, 8), "x": torch.randn(2, 8)}


def run_examples(page):
    """A page's examples run in order, and each sees the names that the earlier ones made."""
    names = {"__name__": "__main__", "raises": pytest.raises}
    for section in page.read_text().split("\n## "):
        if examples := blocks(section, "python"):
            names |= given_to(section)
            exec(RAISING.sub(r"with raises(\2): \1", "\n".join(examples)), names)


@pytest.fixture
def undone(monkeypatch, tmp_path):
    """What examples do to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda: None)
    with torch._dynamo.config.patch(enable_aot_compile=False):
        yield
    USER_RULES.clear()
    logging.getLogger("fusedk").setLevel(logging.NOTSET)
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr("fusedk.handover.hand_over", lambda module, *_, **__: module.forward)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python\n" in page.read_text()], ids=lambda x: x.name
)
def test_examples_run(page, undone, request):
    if page.name not in ("README.md", "deploying.md"):  # Inductor would take most of the time.
        request.getfixturevalue("without_inductor")
    if page.name == "distributed.md":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    run_examples(page)


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("page", "function", "arguments", "pattern"),
    [
        ("patterns", "rmsnorm", [ones(2, 8), 1e-6], "rmsnorm"),
        ("patterns", "layernorm", [ones(2, 8), 1e-6], "layernorm"),
        ("patterns", "indexer", [ones(2, 4, 8), ones(3, 8), ones(2, 4)], "indexer"),
        ("quantised", "to_fp8", [ones(2, 8)], "quantise"),
        (
            *("quantised", "layer"),
            [ones(2, 8), ones(4, 8, dtype=torch.int8), ones(4, 1), ones(4)],
            "dequantise",
        ),
        ("training", "loss", [ones(2, 8), ones(4, 8), ones(2, dtype=int)], "cross_entropy"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_spelling_is_fused(page, function, arguments, pattern):
    examples = blocks((ROOT / "docs" / f"{page}.md").read_text(), "python")
    names = given_to("")
    exec(next(x for x in examples if f"def {function}(" in x), names)
    assert fusedk.explain(names[function], *arguments).to_dict()["patterns"][pattern]["fused"] == 1


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(text):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", text)
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in link]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        return not target.exists() or (anchor and anchor not in anchors_of(target))

    assert not list(filter(is_broken, links_in(page.read_text())))


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links_in(PAGES[0].read_text().partition("| Use |")[2])}
    assert set(PAGES[1:]) <= listed


def test_what_a_user_must_read_is_short():
    table = PAGES[0].read_text().partition("| Use |")[2].partition("\n\n")[0]
    pages = [PAGES[0], *(ROOT / link for link in links_in(table))]
    words = {page.name: len(page.read_text().split()) for page in pages}
    assert "usage.md" in words and sum(words.values()) < 4000, words


def test_every_gpu_kernel_is_described():
    described = set(re.findall(r"\w+", (ROOT / "docs" / "kernels.md").read_text()))
    assert {path.stem for path in ROOT.glob("csrc/*/*.cu")} - described == set()


def test_the_op_reference_is_current():
    script = runpy.run_path(ROOT / "docs" / "op_reference.py")
    text = script["PAGE"].read_text()
    assert text == script["page"](), "run python docs/op_reference.py"
    assert [name for name in fusedk.ops.__all__ if not re.search(rf"\b{name}\(", text)] == []


@pytest.mark.parametrize("name", fusedk.ops.__all__)
def test_a_docstring_describes_only_arguments_that_exist(name):
    function = getattr(fusedk.ops, name)
    heads = re.findall(r"(?m)^- (.*?):", inspect.getdoc(function) or "")
    assert set(re.findall(r"\w+", " ".join(heads))) <= set(inspect.signature(function).parameters)
