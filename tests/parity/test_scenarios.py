"""Faults that wait for a condition: each is caught by its scenario, shrunk, and told apart from a refusal."""

from pathlib import Path

import pytest

from bert_parity.fixtures import BertConfig, InputError, generate_fixture, load_fixture, save_fixture
from bert_parity.fixtures.scenarios.plans import names_in
from bert_parity.parity import check
from bert_parity.parity.pipeline.encoder import EncoderWorkload
from bert_parity.parity.reports.html import web_page

pytest.importorskip("torch")
from limited_ports import Encoder, Whole, limited

pytestmark = pytest.mark.suite

PORTS = Path(__file__).with_name("limited_ports.py")
CONFIG = BertConfig(300, 32, 1, 2, 48, "gelu_erf", max_position_embeddings=160)
FIXTURE = generate_fixture(CONFIG, [11, 4, 7], seed=5)


def run(*targets, **options):
    return check(*targets, **{"fixture": FIXTURE, "device": "cpu"} | options)


def statuses(result):
    return {item.name: item.status for item in result.scenarios}


@pytest.fixture
def verdict_only(monkeypatch):
    monkeypatch.setattr(EncoderWorkload, "diagnose", lambda *_: None)


@pytest.mark.parametrize(
    ("model", "flaw", "scenario", "by_default"),
    [
        (Encoder, "first-32-keys", "length-33", True),
        (Encoder, "squeezed", "length-1", True),
        (Encoder, "mask-by-shape", "batch-as-length", True),
        (Encoder, "lengths", "left-padding", True),
        (Encoder, "lengths", "holes", True),
        (Encoder, "default-mask", "no-mask", True),
        (Encoder, "divides-by-length", "empty-sequences", True),
        (Encoder, "first-mask", "repeated", True),
        (Encoder, "clears-gradients", "accumulated", True),
        (Encoder, "in-inference", "no-gradients", True),
        (Encoder, "in-training", "training-mode", True),
        (Encoder, "raw-memory", "transposed", True),
        (Encoder, "scratch-mask", "inputs-kept", True),
        (Encoder, "one-buffer", "kept-in-inference", True),
        (Encoder, "bare-exp", "shifted-scores", True),
        (Encoder, "small-penalty", "large-scores", True),
        (Encoder, "narrow-squares", "outlier-features", True),
        (Whole, "own-positions", "given-positions", True),
        (Whole, "own-mask", "mask-against-ids", True),
        (Encoder, "variance-by-moments", "large-mean", False),
        (Encoder, "fixed-eps", "large-eps", False),
        (Whole, "16-bit-ids", "large-vocabulary", False),
    ],
)
def test_a_scenario_catches_what_the_fixture_misses(verdict_only, model, flaw, scenario, by_default):
    dtype = "float16" if flaw == "narrow-squares" else "float32"
    wrong, right = run(limited(flaw, model), limited("", model), scenarios=scenario, dtype=dtype).targets
    assert (wrong.status, statuses(wrong)) == ("failed", {"fixture": "passed", scenario: "failed"})
    assert statuses(right) == {"fixture": "passed", scenario: "passed"}
    assert (scenario in names_in("default")) == by_default


def test_a_correct_model_passes_the_default_suite():
    report = run(limited("", Whole), dtype="float16")
    assert report.passed, report
    assert set(statuses(report.targets[0]).values()) == {"passed"}
    assert len(report.targets[0].scenarios) > 40 and "lengths over 160" in str(report)


@pytest.mark.paddle
def test_the_fused_targets_refuse_nothing():
    pytest.importorskip("paddle")
    targets = "torch-fused", "paddle-fused", "paddle-static"
    report = run(*targets, scenarios="all", skip_scenarios="many-positions")
    assert report.passed, report
    for result in report.targets:
        assert set(statuses(result).values()) == {"passed"} and "odd-sizes" in statuses(result)


@pytest.mark.parametrize(
    ("flaw", "scenario", "shape", "words"),
    [
        ("first-32-keys", "length-64", (1, 33), "fails from 33 tokens; passes at 32"),
        ("lengths", "left-padding", (1, 2), "fails with left padding; passes with right padding"),
        ("in-training", "training-mode", (1, 1), "fails in training mode; passes in a plain call"),
        ("first-mask", "repeated", (2, 2), "fails after a call on other data; passes in a plain call"),
    ],
)
def test_a_failure_is_shrunk_and_fails_again_alone(tmp_path, flaw, scenario, shape, words):
    report = run(limited(flaw), scenarios=scenario, save_failure=tmp_path / "failure.h5")
    assert words in str(report) and f"--skip-scenarios {scenario}" in str(report)
    saved = load_fixture(tmp_path / "failure.h5")
    assert saved.mask.shape == shape
    wrong, right = run(limited(flaw), limited(), fixture=saved, scenarios="fixture").targets
    assert (wrong.status, right.status) == ("failed", "passed")


def test_a_refusal_passes_and_is_on_the_verdict_line():
    report = run(limited("raises"), scenarios="left-padding,no-padding")
    assert report.passed and str(report).endswith("build refused left-padding")
    assert statuses(report.targets[0]) == {
        "fixture": "passed",
        "left-padding": "refused",
        "no-padding": "passed",
    }
    page = web_page(report)
    assert '<th>left-padding</th><td><span class="refused">' in page and "only &lt;right&gt; padding" in page


def test_an_exception_on_the_fixture_or_a_device_fault_is_an_error():
    left = FIXTURE.with_batch(FIXTURE.hidden_states, FIXTURE.mask[:, ::-1], FIXTURE.output_gradient, None)
    assert run(limited("raises"), fixture=left, scenarios="no-padding").exit_status == 2
    assert run(limited("device-fault"), scenarios="holes").exit_status == 2


def test_the_command_line(cli):
    save_fixture(FIXTURE, "fixture.h5")
    targets = ("--target", f"{PORTS}:lengths", "--target", f"{PORTS}:segfaults")
    options = (
        "--scenarios",
        "holes,left-padding",
        "--skip-scenarios",
        "left-padding",
        "--save-failure",
        "failure.h5",
    )
    ran = cli(
        "check", "--fixture", "fixture.h5", "--device", "cpu", *targets, *options, "--json", "result.json"
    )
    wrong, crashed = ran.data["targets"]
    assert (ran.status, crashed["status"]) == (1, "error") and "scenario holes" in crashed["reason"]
    assert wrong["first_divergence"]["scenario"] == "holes" and wrong["cause"] == "mask-as-lengths"
    assert wrong["first_divergence"]["module"] == "layer.0"
    assert wrong["scenarios"][:2] == [
        {"name": "fixture", "status": "passed"},
        {"name": "holes", "status": "failed"},
    ]
    assert wrong["smallest_failure"]["shape"] == list(load_fixture("failure.h5").mask.shape)
    assert "skipped: left-padding" in ran.out


def test_a_skipped_scenario_does_not_fail():
    assert run(limited("lengths"), scenarios="masks", skip_scenarios="left-padding,holes,hidden-tiles").passed


def test_a_given_tolerance_binds_the_fixture_alone():
    report = run(limited(), scenarios="large-scores", rtol=0, atol=1e-4)
    worst = max(item.difference.excess for item in report.targets[0].scenarios[1].comparisons)
    assert report.passed and worst > 1e-4


@pytest.mark.parametrize("options", [{"scenarios": "hole"}, {"scenarios": ""}, {"skip_scenarios": "fixture"}])
def test_a_wrong_name_is_refused(options):
    with pytest.raises(InputError, match="scenarios"):
        run(limited(), **options)
