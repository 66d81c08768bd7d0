from html.parser import HTMLParser
from itertools import combinations

import networkx as nx
import pytest
import torch
from torch import nn

import fusedk
from fusedk.report.layout import arrange
from fusedk.report.pictures import pictures
from support.reported import TOKENS, WIDTH, Block, Stack, hostile, pointwise, wrong_axis


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def tags(self):
        return {tag for tag, _ in self.elements}

    def boxes(self, kind):
        return sum(tag == "g" and given.get("class") == kind for tag, given in self.elements)


def test_the_page_draws_one_layer_with_its_miss_and_needs_no_other_file():
    page = Page(fusedk.explain(*wrong_axis()).to_html())
    assert [page.boxes(kind) for kind in ("fused", "stock", "missed", "outside")] == [3, 2, 1, 1]
    assert "layers.{0-2} (3 layers)" in page.text
    assert "softmax is over axis 1, not the last" in page.text
    assert not any({"src", "href"} & set(given) for _, given in page.elements)


def test_names_stay_text():
    report, plain = fusedk.explain(*hostile()), fusedk.explain(*wrong_axis())
    for form in ("to_html", "_repr_html_"):
        page, harmless = (Page(getattr(each, form)()) for each in (report, plain))
        assert [(tag, list(given)) for tag, given in page.elements] == [
            (tag, list(given)) for tag, given in harmless.elements
        ]
        assert r"<script>alert(1)</script>[red]\x1b[31m" in page.text
    assert "\x1b" not in str(report)


def test_pointwise_work_is_shown_with_its_expression_or_reason_as_text():
    model, inputs = pointwise()
    report = fusedk.explain_with(device="cuda")(model, *inputs)
    _, taken, left = report.to_dict()["sites"]
    assert "x0 < x1" in taken["expression"] and left["kernel"] is None
    html = report.to_html()
    assert "x0 < x1" not in html
    for text in (str(report), Page(html).text):
        before, after = text.split("Pointwise work left to Inductor")
        assert taken["expression"] in before and left["reason"] not in before
        assert left["reason"] in after
        assert "One call runs 1 launch list, and 1 launch of fusedk's kernels in all." in text
    (picture,) = pictures(report._operations)
    assert any(taken["expression"] in box.note for box in picture.boxes)


def test_a_notebook_gets_a_fragment():
    tags = Page(fusedk.explain(*wrong_axis())._repr_html_()).tags
    assert {"table", "svg"} <= tags and not {"html", "body", "script"} & tags


def drawn(fn, *args):
    with torch.no_grad():
        return pictures(fusedk.explain(fn, *args)._operations)


def test_each_kind_of_layer_is_drawn_and_one_with_a_miss_comes_first():
    found = drawn(Stack(Block(-1), Block(1), Block(-1)), torch.randn(2, TOKENS, WIDTH))
    assert [picture.title for picture in found] == ["layers.1 (1 layer)", "layers.{0,2} (2 layers)"]


def test_a_reader_of_a_cache_stands_below_the_write():
    def step(cache, positions, new):
        cache.index_copy_(0, positions, new)
        return cache.sum(0)

    (picture,) = drawn(step, torch.zeros(4, 8), torch.tensor([1]), torch.ones(1, 8))
    *_, write, read = sorted(picture.boxes, key=lambda box: box.y)
    assert read.lines == ["sum"] and write.y < read.y


def test_a_long_graph_is_cut_and_says_so():
    def long(x):
        for _ in range(200):
            x = x.sin()
        return nn.functional.layer_norm(x, [4])

    (picture,) = drawn(long, torch.randn(4))
    assert picture.title.endswith("150 of 201 ops")


@pytest.mark.parametrize("seed", range(5))
def test_boxes_never_overlap_and_edges_run_down(seed):
    graph = nx.DiGraph(nx.gnp_random_graph(25, 0.12, seed).edges)
    widths = {node: 40 + 7 * node for node in graph}
    points, routes = arrange(graph, widths)
    for a, b in combinations(graph, 2):
        (x, row), (other_x, other_row) = points[a], points[b]
        assert row != other_row or abs(x - other_x) > (widths[a] + widths[b]) / 2
    for (a, b), route in zip(graph.edges, routes, strict=True):
        assert [row for _, row in route] == list(range(points[a][1], points[b][1] + 1))
