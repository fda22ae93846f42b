"""Turning results into rows with verdicts, and those into the docs' tables and chart."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.case import FLOAT8, FLOOR, OURS, is_peer
from benchmarks.suites import SUITES

Result = dict[str, Any]


class Row(NamedTuple):
    name: str
    workload: str
    dtype: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool | None
    """None where nothing is required."""


def _figure(result: Result, name: str) -> str:
    figure = result["figures"][name]
    spread = (figure["max"] - figure["min"]) / 2 / figure["median"]
    median = f"{figure['median']:#.3g}" if figure["median"] < 99.5 else f"{figure['median']:,.0f}"
    return f"{median} {result['unit']}" + (f" ±{spread:.0%}" if spread else "")


def rows(result: Result) -> Iterator[Row]:
    medians = {name: figure["median"] for name, figure in result["figures"].items()}
    for goal in result["goals"]:
        ours, target = goal["ours"], goal["target"]
        where = goal["row"], result["workload"], "float8" if ours == FLOAT8 else result["dtype"]
        against = [name for name in goal["against"] or filter(is_peer, medians) if name in medians]
        if goal["limit"] is not None:
            limit = f"under {goal['limit']} {result['unit']}"
            yield Row(*where, _figure(result, ours), "", "", limit, medians[ours] < goal["limit"])
        elif least := goal.get("least"):
            yield Row(*where, _figure(result, ours), "", "", f"{least:,} or more", medians[ours] >= least)
        elif ours not in medians or not against:
            yield Row(
                *where, "not measured", "", "", f"{target:.3g}" if target else "", False if target else None
            )
        else:
            best = min(against, key=medians.__getitem__)
            ratio = medians[best] / medians[ours]
            digits = 3 if target and ratio < target <= round(ratio, 2) else 2  # A miss must look like one.
            figures = _figure(result, ours), f"{_figure(result, best)} ({best})", f"{ratio:.{digits}f}"
            yield Row(
                *where, *figures, f"{target:.3g}" if target else "", ratio >= target if target else None
            )


def line(row: Row) -> str:
    verdict = {True: "met", False: "**missed**", None: ""}[row.met]
    return "| " + " | ".join([*row[:-2], f"{row.target} {verdict}".strip()]) + " |"


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, with the suites that only `old` has. Those keep their commit."""
    if (old["card"], old["versions"]) != (new["card"], new["versions"]):
        raise ValueError("runs on different cards or libraries cannot share a table")
    measured, order = {result["suite"] for result in new["results"]}, list(SUITES)
    kept = [{"commit": old["commit"]} | x for x in old["results"] if x["suite"] not in measured]
    return new | {"results": sorted(kept + new["results"], key=lambda result: order.index(result["suite"]))}


def tables(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [f"Measured on one {run['card']} at commit `{run['commit']}`, with {versions}.", ""]
    others: dict[str, dict[str, None]] = {}
    for result in run["results"]:
        if result.get("commit", run["commit"]) != run["commit"]:
            others.setdefault(result["commit"], {})[f"`{result['suite']}`"] = None
    lines[1:1] = [f"At `{commit}`: {', '.join(suites)}." for commit, suites in others.items()]
    lines += [
        "| Row | Workload | Dtype | Ours | Best peer | Ratio | Target |",
        "|---|---|---|---|---|---|---|",
    ]
    found = [row for result in run["results"] for row in rows(result)]
    order = list(dict.fromkeys(row.name for row in found))
    lines += map(line, sorted(found, key=lambda row: order.index(row.name)))
    missing = {f"{name}: {why}" for result in run["results"] for name, why in result["unavailable"].items()}
    if missing:
        lines += [
            "",
            "Peers that were left out of some rows:",
            "",
            *(f"- {entry}" for entry in sorted(missing)),
        ]
    measured = {result["suite"] for result in run["results"]}
    if absent := [f"`{suite}`" for suite in SUITES if suite not in measured]:
        lines += ["", f"Suites that this run did not measure: {', '.join(absent)}."]
    return "\n".join(lines)


def rewrite_page(page: Path, run: dict[str, Any]) -> None:
    """Replace what stands between the page's two `results` comments."""
    pattern = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda _: f"{tables(run)}\n", page.read_text("utf-8")), "utf-8")


def draw_chart(path: Path, results: Iterable[Result], card: str) -> None:
    """Every contender's time for a BERT-large layer's training step in float16."""
    from matplotlib.figure import Figure

    shown = [
        result
        for result in results
        if re.fullmatch(r"layer-large-.*-float16", result["suite"])
        and "training" in result["goals"][0]["row"]
    ]
    if not shown:
        return
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, result in zip(
        figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True
    ):
        names = list(result["figures"])[::-1]
        colours = [
            "#0b6e4f" if n.startswith(OURS) else "#d0d0d0" if n.startswith(FLOOR) else "#7a8ca3"
            for n in names
        ]
        bars = axes.barh(names, [result["figures"][name]["median"] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=result["workload"], xlabel="milliseconds")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"One layer's training step, float16, dropout 0.1, {card}")
    figure.savefig(path, dpi=110)
