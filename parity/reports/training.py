"""What the reports say of a training run."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from bert_parity.parity.core.results import FAILED, PASSED, Drift, Result, TargetResult
from bert_parity.parity.reports import text
from bert_parity.parity.reports.data import failure_data, status_data, verdict_data
from bert_parity.parity.reports.wording import STATUS_WORDS, ratio_text, verdict_parts
from bert_parity.parity.training.workload import Training

_COLUMN = 15
_CURVES = ("losses", "loss_ratios", "weight_errors", "weight_ratios")


def describe(report: Result[Training]) -> str:
    return text.paragraphs(
        [title(report)],
        _table(report),
        [*text.summaries(report, _summary), *_spread(report)],
        text.not_checked(report) if drifts_of(report) else [],
        [verdict_line(report)],
    )


def drifts_of(report: Result[Training]) -> dict[str, Drift]:
    return {result.name: result.drift for result in report.targets if result.drift}


def title(report: Result[Training]) -> str:
    fixture, recipe, settings = report.subject.fixture, report.subject.recipe, report.settings
    return (
        f"{fixture.source}, {fixture.config.hidden_act}, {settings.dtype}, "
        f"dropout {settings.dropout or 0:g}: "
        f"{recipe.steps} steps of {recipe.optimizer} at {recipe.learning_rate:g}"
    )


def verdict_line(report: Result[Training]) -> str:
    parts = verdict_parts(report, STATUS_WORDS | {FAILED: "drifted", PASSED: "stayed with the oracle"})
    return f"{('PASSED', 'FAILED', 'ERROR')[report.exit_status]}: {'; '.join(parts)}."


def report_data(report: Result[Training]) -> dict[str, Any]:
    fixture, allowances = report.subject.fixture, report.subject.allowances
    return verdict_data(report, verdict_line(report)) | {
        "fixture": {"source": fixture.source, "hash": fixture.content_hash},
        **asdict(report.subject.recipe),
        "losses": allowances.exact.losses.tolist(),
        "loss_allowances": allowances.loss.tolist(),
        "resolution": allowances.resolution.tolist(),
        "targets": [_target_data(result) for result in report.targets],
    }


def _target_data(result: TargetResult) -> dict[str, Any]:
    drift = result.drift
    return {
        **status_data(result),
        "first_divergence": asdict(drift.divergence) if drift and drift.divergence else None,
        **failure_data(result),
        **{name: getattr(drift, name).tolist() if drift else None for name in _CURVES},
    }


def _table(report: Result[Training]) -> Iterator[str]:
    if not (drifts := drifts_of(report)):
        return
    steps, losses = report.subject.recipe.steps, report.subject.allowances.exact.losses
    widths = [max(_COLUMN, len(name)) for name in drifts]

    def row(step: object, loss: str, cells: list[str]) -> str:
        columns = "".join(f" {cell:>{width}}" for cell, width in zip(cells, widths, strict=True))
        return f"{step:>5} {loss:>11}{columns}"

    yield "Worst error over allowance since the row above, loss / weights. ! marks a failure."
    yield row("step", "exact loss", list(drifts))
    marks = [digit * 10**power for power in range(len(str(steps))) for digit in (1, 2, 5)]
    ends = [*(mark for mark in marks if mark < steps), steps]
    for start, end in zip([0, *ends], ends, strict=False):
        cells = [
            f"{_cell(drift.loss_ratios[start:end])} / {_cell(drift.weight_ratios[start:end])}"
            for drift in drifts.values()
        ]
        yield row(end, f"{losses[end - 1]:.6g}", cells)


def _cell(ratios: np.ndarray) -> str:
    worst = float(ratios.max())
    return f"{'!' * (worst > 1) + ratio_text(worst):>5}"


def _summary(result: TargetResult) -> list[str]:
    assert result.drift is not None
    losses, divergence = result.drift.losses, result.drift.divergence
    lines = [f" on {result.backend}; loss {losses[0]:.7g} to {losses[-1]:.7g}"]
    if divergence:
        place = f"step {divergence.step}, {divergence.tensor}"
        lines.append(f"First divergence: {place}, at {ratio_text(divergence.ratio)} times its allowance.")
        lines.append("`bert-parity check` places a fault within a layer, and names it.")
    return lines


def _spread(report: Result[Training]) -> Iterator[str]:
    if len(curves := [drift.losses for drift in drifts_of(report).values()]) > 1:
        spread = (np.ptp(curves, axis=0) / report.subject.allowances.exact.losses).max()
        yield f"At their furthest, two targets' losses differ by {spread:.1e} of the loss."
