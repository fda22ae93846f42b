"""The report as JSON. Fields may be added under one `schema`, but never changed or removed."""

import json
import math
from dataclasses import asdict
from typing import Any

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import (
    FixtureSummary,
    ModelSummary,
    Pair,
    Result,
    RoundingCost,
    SmallestFailure,
    TargetResult,
)
from bert_parity.parity.core.tensors import Key
from bert_parity.parity.reports.wording import position, verdict_line

SCHEMA = 1


def as_json(data: dict[str, Any]) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite({"schema": SCHEMA} | data), indent=1, allow_nan=False) + "\n"


def report_data(report: Result) -> dict[str, Any]:
    subject = report.subject
    return verdict_data(report, verdict_line(report)) | {
        "fixture": asdict(subject) if isinstance(subject, ModelSummary) else _fixture(subject),
        "reference": subject.reference,
        "pairs": [pair_data(pair) for pair in report.pairs],
        "targets": [_target(result, subject) for result in report.targets],
    }


def verdict_data(report: Result, verdict: str) -> dict[str, Any]:
    """The fields that every kind of check has."""
    return {
        "passed": report.passed,
        "verdict": verdict,
        "exit_status": report.exit_status,
        "dtype": report.settings.dtype,
        "dropout": report.settings.dropout,
        "seed": report.settings.seed,
        "not_checked": report.not_checked,
    }


def status_data(result: TargetResult) -> dict[str, Any]:
    return {"name": result.name, "status": result.status, "backend": result.backend}


def failure_data(result: TargetResult) -> dict[str, Any]:
    return {"reason": result.reason or None, "output": result.output or None}


def pair_data(pair: Pair) -> dict[str, Any]:
    return {
        "targets": [pair.first, pair.second],
        "passed": pair.passed,
        "bitwise": pair.bitwise,
        "tensors": len(pair.comparisons),
        "elements": pair.elements,
        "differing_elements": pair.differing,
        "summed_difference": pair.summed_difference,
        "worst_ratio": pair.worst_ratio,
    }


def comparison_data(comparison: Comparison) -> dict[str, Any]:
    difference, allowance = comparison.difference, comparison.allowance
    return {
        "passed": comparison.passed,
        "ratio": comparison.ratio,
        "rtol": allowance.rtol,
        "atol": allowance.atol,
        "atol_needed": difference and max(difference.excess, 0),
        "rms_allowed": allowance.rms,
        "rms_error": difference and difference.rms,
    }


def _fixture(subject: FixtureSummary) -> dict[str, Any]:
    return {
        "source": subject.source,
        "hash": subject.content_hash,
        "layers": subject.layers,
        "activation": subject.activation,
        "lengths": subject.mask.sum(axis=1).tolist(),
        "guessed": subject.guessed or None,
    }


def _target(result: TargetResult, subject: FixtureSummary) -> dict[str, Any]:
    header, first, seen = result.header, result.first_divergence, result.divergence
    return {
        **status_data(result),
        "cause": result.cause,
        "first_divergence": first and _key(first) | {"scenario": result.scenario, "module": result.module},
        "worst_element": seen and _key(seen.key) | position(seen, result.batch or subject),
        "scenarios": scenario_data(result),
        "smallest_failure": result.smallest and _smallest(result.smallest),
        "rounding": result.rounding and _rounding(result.rounding),
        "findings": [
            _key(item.key) | {"cause": item.cause, "detail": item.detail, "remedy": item.remedy or None}
            for item in result.findings
        ],
        **failure_data(result),
        **({"parameters": result.parameters} if result.parameters else {}),
        "device": header and header.device,
        "tf32": header and header.tf32,
        "versions": header and header.versions,
        "not_checked": result.not_checked,
        "chosen": result.chosen,
        "poolings": result.poolings,
        "unjudged": result.unjudged,
        "comparisons": [
            _key(item.key) | {"run": item.case} | comparison_data(item)
            for item in sorted(result.comparisons, key=lambda item: item.key.order)
        ],
    }


def scenario_data(result: TargetResult) -> list[dict[str, Any]]:
    reasons = ({"reason": item.reason} if item.reason else {} for item in result.scenarios)
    return [
        {"name": item.name, "status": item.status} | reason
        for item, reason in zip(result.scenarios, reasons, strict=True)
    ]


def _rounding(cost: RoundingCost) -> dict[str, Any]:
    return vars(cost) | {"layers": [layer._asdict() for layer in cost.layers]}


def _smallest(smallest: SmallestFailure) -> dict[str, Any]:
    fixture = smallest.fixture
    return {
        "shape": list(fixture.mask.shape),
        "lengths": fixture.lengths.tolist(),
        "call": fixture.call.departures(),
        "boundaries": smallest.boundaries,
    }


def _key(key: Key) -> dict[str, Any]:
    return {"layer": key.layer if key.in_encoder else None, "tensor": key.name, "direction": key.direction}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
