import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from importlib import metadata
from pathlib import Path

import pytest
from ports import port

from bert_parity.fixtures import generate_fixture
from bert_parity.parity import check
from bert_parity.parity.reports.data import as_json, report_data
from bert_parity.parity.reports.html import web_page

pytest.importorskip("torch")

HOSTILE = '<script>alert("x")</script><img src=x onerror=y>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(small):
    def crashing(config):
        raise ValueError(HOSTILE)

    faulty = port(faults={1: "tanh", 2: "nan"})
    faulty.__name__ = HOSTILE
    return check(port(), faulty, crashing, fixture=small, device="cpu")


def test_the_page_has_the_verdict_and_cause_first_and_then_three_pictures(report):
    page = Page(web_page(report))
    order = [
        page.text.index(words)
        for words in (
            "FAIL",
            "gelu-variant",
            "Error over allowance",
            "Error against depth",
            "The first bad tensor",
        )
    ]
    assert order == sorted(order)
    first = [attributes["title"] for tag, attributes in page.tags if attributes.get("class") == "first"]
    assert len(first) == 1 and first[0].startswith("layer 1, ffn.activation, forward")


def test_the_page_fetches_nothing_and_names_stay_text(report):
    page = Page(web_page(report))
    assert HOSTILE in page.text and not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("href", "src")
    ]
    assert links and all(link.startswith("data:image/png") for link in links)


def test_json_is_strict_even_with_nan_in_the_model(report):
    data = json.loads(as_json(report_data(report)), parse_constant=pytest.fail)
    assert [target["status"] for target in data["targets"]] == ["passed", "failed", "error"]
    assert [finding["cause"] for finding in data["targets"][1]["findings"]] == ["gelu-variant", "non-finite"]
    assert all(item["rtol"] > 0 and item["atol"] > 0 for item in data["targets"][0]["comparisons"])


def test_a_deep_stack_still_fits_one_screen(small):
    deep = generate_fixture(small.config.replace(num_hidden_layers=24), [4, 2])
    lines = str(check(port(), fixture=deep, device="cpu", forward_only=True)).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_the_plugin_gives_a_case_for_each_layer_and_tensor(tmp_path):
    (tmp_path / "port.py").write_text(Path(__file__).with_name("ports.py").read_text())
    (tmp_path / "test_port.py").write_text(
        "import pytest\n\n"
        '@pytest.mark.parity(target="port.py:relu_in_layer_1", layers=2, device="cpu", forward_only=True,\n'
        '    scenarios="holes,largest-id")\n'
        "def test_port(parity_case):\n"
        "    parity_case.check()\n"
    )
    installed = any(entry.name == "bert_parity" for entry in metadata.entry_points(group="pytest11"))
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", str(tmp_path)]
    command += [] if installed else ["-p", "bert_parity.parity.pytest_plugin"]
    out = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path.parent, env=os.environ | {"COLUMNS": "200"}
    ).stdout
    assert (
        "[layer1-forward-ffn.preactivation] PASSED" in out and "[layer1-forward-ffn.activation] FAILED" in out
    )
    assert "[scenario-holes] FAILED" in out and "[scenario-largest-id] SKIPPED" in out
    assert "5 failed, 17 passed" in out and "Cause: activation (layer 1, ffn.activation, forward)" in out
