"""The published figures are those of results.json."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report

    return report


@pytest.fixture
def run():
    return json.loads((ROOT / "benchmarks" / "results.json").read_text())


def test_the_page_shows_the_stored_run(report, run):
    assert report.tables(run) in (ROOT / "docs" / "performance.md").read_text("utf-8")


def test_a_suite_without_results_is_named(report, run):
    assert "`serving`" not in report.tables(run)
    run["results"] = [result for result in run["results"] if result["suite"] != "serving"]
    assert re.search("did not measure: .*`serving`", report.tables(run))


def test_a_partial_run_replaces_its_own_suites(report, run):
    serving = [{**result, "commit": "abc"} for result in run["results"] if result["suite"] == "serving"]
    both = report.merged(run, run | {"commit": "abc", "results": serving})
    assert len(both["results"]) == len(run["results"])
    assert re.search(f"at commit `abc`.*At `{run['commit']}`: ", report.tables(both), re.DOTALL)
    assert "`serving`" not in report.tables(both)
    with pytest.raises(ValueError, match="different cards"):
        report.merged(run, run | {"card": "another"})


def test_a_row_gives_the_dtype_of_our_contender(report, run):
    dtypes = {row.name: row.dtype for result in run["results"] for row in report.rows(result)}
    assert dtypes["MLPerf's step in FP8"] == "float8"
    assert dtypes["MLPerf's step in bfloat16"] == "bfloat16"
