import zlib  # noqa: F401  (before Paddle 2.6.2, which would corrupt it)

import pytest

from bert_parity.parity.reports import training as reports

pytestmark = pytest.mark.paddle
pytest.importorskip("paddle")

from bert_parity.parity.runners import paddlepaddle  # noqa: E402

TARGETS = "paddle-fused", "paddle-static", "paddle-stock"


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb"])
def test_correct_encoders_pass(train, optimizer):
    report = train(*TARGETS, optimizer=optimizer)
    assert report.exit_status == 0, reports.describe(report)


def test_half_precision_with_dropout(train):
    report = train(*TARGETS, dtype="bfloat16", dropout=0.1, by_name=False)
    assert [result.status for result in report.targets] == ["passed", "passed", "skipped"]
    assert all(drift.worst_ratio > 0.02 for drift in reports.drifts_of(report).values())


@pytest.mark.parametrize(("by_name", "status"), [(True, "error"), (False, "skipped")])
def test_training_is_refused_where_paddle_fails_the_known_sum(train, monkeypatch, by_name, status):
    check = paddlepaddle.Adapter.require_own_kernels

    def on_a_dead_card(side, dtype):
        with monkeypatch.context() as patch:
            patch.setattr(side, "on_gpu", True)
            check(side, dtype)

    monkeypatch.setattr(paddlepaddle, "kernel_problem", lambda: "a known sum gives a wrong result")
    monkeypatch.setattr(paddlepaddle.Adapter, "require_own_kernels", on_a_dead_card)
    report = train(*TARGETS, steps=1, by_name=by_name)
    assert {(item.status, item.reason) for item in report.targets} == {
        (status, "a known sum gives a wrong result")
    }
    assert report.exit_status == 2
