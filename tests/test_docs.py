"""What the docs promise can be found."""

import collections
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def reference_names():
    """Each module in a heading of docs/reference.md, with the names in the first column below it."""
    names, modules = collections.defaultdict(set), []
    for line in (ROOT / "docs" / "reference.md").read_text().splitlines():
        if line.startswith("## "):
            modules = re.findall(r"`([\w.]+)`", line)
        elif line.startswith("| `"):
            for module in modules:
                names[module] |= set(re.findall(r"`(\w+)`", line.split("|")[1]))
    return names


NAMES = reference_names()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.paddle] if ".paddle" in name else []) for name in NAMES]
)
def test_the_reference_lists_what_a_module_exports(name):
    for part, framework in ((".pytorch", "torch"), (".paddle", "paddle")):
        if part in name:
            pytest.importorskip(framework)
    module = importlib.import_module(name)
    assert [each for each in NAMES[name] if not hasattr(module, each)] == []
    if hasattr(module, "__path__"):  # A package exports nothing but what is public.
        assert set(module.__all__) == NAMES[name]


def test_links_between_the_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.name, page.parent / (file or page.name), anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 20
    assert [
        link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))
    ] == []
