"""A training check as text and as JSON."""

import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from bert_parity.parity.core.results import ERROR, FAILED, PASSED, SKIPPED
from bert_parity.parity.reports.wording import ratio_text
from bert_parity.parity.training.task import WATCHED
from bert_parity.parity.training.workload import Result, TrainingReport

_WIDTH = 100
_COLUMN = 15


def describe(report: TrainingReport) -> str:
    blocks = [
        [title(report)],
        _table(report),
        _summaries(report),
        _not_checked(report),
        [verdict_line(report)],
    ]
    return "\n\n".join(text for block in blocks if (text := "\n".join(block)))


def title(report: TrainingReport) -> str:
    recipe, settings = report.recipe, report.settings
    return (
        f"{report.fixture.source}, {report.fixture.config.hidden_act}, {settings.dtype}, "
        f"dropout {settings.dropout or 0:g}: "
        f"{recipe.steps} steps of {recipe.optimizer} at {recipe.learning_rate:g}"
    )


def verdict_line(report: TrainingReport) -> str:
    verdict = {0: "PASSED", 1: "FAILED", 2: "ERROR"}[report.exit_status]
    phrases = {
        FAILED: "drifted",
        ERROR: "could not run",
        PASSED: "stayed with the oracle",
        SKIPPED: "skipped",
    }
    parts = []
    for status, phrase in phrases.items():
        if names := [result.name for result in report.results if result.status == status]:
            parts.append(f"{', '.join(names)} {phrase}")
    return f"{verdict}: {'; '.join(parts)}."


def report_data(report: TrainingReport) -> dict[str, Any]:
    settings, allowances = report.settings, report.allowances
    return {
        "passed": report.exit_status == 0,
        "verdict": verdict_line(report),
        "exit_status": report.exit_status,
        "fixture": {"source": report.fixture.source, "hash": report.fixture.content_hash},
        "dtype": settings.dtype,
        "dropout": settings.dropout,
        "seed": settings.seed,
        **asdict(report.recipe),
        "losses": allowances.exact.losses.tolist(),
        "loss_allowances": allowances.loss.tolist(),
        "resolution": allowances.resolution.tolist(),
        "not_checked": list(_gaps(report)),
        "targets": [_target_data(result) for result in report.results],
    }


def _target_data(result: Result) -> dict[str, Any]:
    drift, curves = result.drift, ("losses", "loss_ratios", "weight_errors", "weight_ratios")
    return {
        "name": result.name,
        "status": result.status,
        "backend": result.backend,
        "first_divergence": asdict(drift.divergence) if drift and drift.divergence else None,
        "reason": result.reason or None,
        "output": result.output or None,
        **{name: getattr(drift, name).tolist() if drift else None for name in curves},
    }


def _table(report: TrainingReport) -> Iterator[str]:
    if not (drifts := report.drifts):
        return
    steps, losses = report.recipe.steps, report.allowances.exact.losses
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


def _summaries(report: TrainingReport) -> Iterator[str]:
    width = max(len(result.name) for result in report.results)
    for result in report.results:
        start = f"{result.name:<{width}}  {result.status}"
        if result.drift is None:
            yield f"{start}: {result.reason}"
            yield from (f"    {line}" for line in result.output.splitlines())
            continue
        losses, divergence = result.drift.losses, result.drift.divergence
        yield f"{start} on {result.backend}; loss {losses[0]:.7g} to {losses[-1]:.7g}"
        if divergence:
            place = f"step {divergence.step}, {divergence.tensor}"
            yield f"    First divergence: {place}, at {ratio_text(divergence.ratio)} times its allowance."
            yield "    `bert-parity check` places a fault within a layer, and names it."
    if len(report.drifts) > 1:
        curves = np.array([drift.losses for drift in report.drifts.values()])
        spread = (np.ptp(curves, axis=0) / report.allowances.exact.losses).max()
        yield f"At their furthest, two targets' losses differ by {spread:.1e} of the loss."


def _not_checked(report: TrainingReport) -> Iterator[str]:
    if report.drifts:
        yield "Not checked:"
        for note in _gaps(report):
            yield textwrap.fill(note, _WIDTH, initial_indent="  ", subsequent_indent="    ")


def _gaps(report: TrainingReport) -> Iterator[str]:
    resolution = report.allowances.resolution
    yield f"drift within the allowance: at the end, {resolution[-1]:.1e} of a typical parameter's movement"
    if resolution[-1] >= 1:
        last = np.flatnonzero(resolution < 1)[-1] + 1
        yield f"anything after step {last}: correct runs part company there. Use a smaller --learning-rate"
    yield f"before the last step, all but {WATCHED} elements of each parameter"
    if report.recipe.optimizer == "adamw":
        yield "gradients that are off by a factor, which AdamW mostly divides out; --optimizer sgd shows them"
    if not report.settings.dropout:
        yield "dropout; give --dropout"
