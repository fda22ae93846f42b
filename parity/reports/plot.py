"""A training check as a picture."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.core.results import Result
from bert_parity.parity.reports.training import drifts_of, title
from bert_parity.parity.training.workload import Training

_FORMATS = ("png", "svg", "pdf")
_LIMIT = {"color": "black", "linestyle": "--", "linewidth": 1}


def format_of(path: str) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FORMATS:
        raise InputError(f"--plot {path}: unknown format. End the name in .{', .'.join(_FORMATS)}.")
    return suffix


def draw(report: Result[Training], kind: str = "png") -> bytes:
    figure = Figure(figsize=(11, 7), layout="constrained")
    figure.suptitle(title(report), parse_math=False)
    (loss, loss_error), (weight_error, weight_ratio) = panels = figure.subplots(2, 2, sharex=True)
    allowances, steps = report.subject.allowances, np.arange(1, report.subject.recipe.steps + 1)
    exact, marker = allowances.exact.losses, "o" if len(steps) == 1 else None

    loss.plot(steps, exact, color="lightgray", linewidth=6, marker=marker, label="float64 oracle")
    for index, (name, drift) in enumerate(drifts_of(report).items()):
        style = {"color": f"C{index}", "linewidth": 1, "marker": marker}
        loss.plot(steps, drift.losses, label=f" {name}", **style)  # "_name" would get no legend.
        loss_error.plot(steps, abs(drift.losses - exact), alpha=0.7, **style)
        weight_error.plot(steps, drift.weight_errors, **style)
        weight_ratio.plot(steps, drift.weight_ratios, **style)
    loss_error.plot(steps, allowances.loss, label="allowance", **_LIMIT)
    weight_error.plot(
        steps, np.sqrt((allowances.moved**2).mean(axis=0)), color="gray", label="distance moved"
    )
    weight_ratio.axhline(1, label="allowance", **_LIMIT)

    titles = (
        "Loss",
        "Loss: difference from the oracle",
        "Weights: RMS difference from the oracle",
        "Weights: the worst parameter's error over allowance",
    )
    for panel, text in zip(panels.flat, titles, strict=True):
        panel.set(title=text, yscale="linear" if panel is loss else "log")
        panel.grid(alpha=0.3)
        for label in panel.legend().get_texts():
            label.set_parse_math(False)  # A target's name may hold dollar signs.
    for panel in panels[-1]:
        panel.set_xlabel("step")
    figure.savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()
