"""A check cut into pytest cases. It runs once, when the first of them asks."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.plans import DEFAULT, joined_names
from bert_parity.fixtures.scenarios.suite import chosen_plans
from bert_parity.parity.api import Report, TargetLike, check
from bert_parity.parity.core.results import FAILED, PASSED
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, UNSEEN, Key
from bert_parity.parity.generic.choosing import is_generic, with_stock_reference
from bert_parity.parity.pipeline.inputs import choose_fixture, read_mapping
from bert_parity.parity.pipeline.stages import Lineup
from bert_parity.parity.reports import wording
from bert_parity.parity.reports.text import diagnosis_lines
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Target

_SOURCES = ("preset", "checkpoint", "fixture", "text", "layers")
# The verdict's case covers these. Most repeat a neighbour, and few models show them.
_NO_CASE = {*UNSEEN, "ffn.norm"}


@dataclass(frozen=True)
class Case:
    """One tensor of one layer, or one scenario, in all targets. With neither, the whole check's verdict."""

    report: Callable[[], Report]
    key: Key | None = None
    scenario: str | None = None

    @property
    def name(self) -> str:
        if self.scenario:
            return f"scenario-{self.scenario}"
        return f"layer{self.key.layer}-{self.key.direction}-{self.key.name}" if self.key else "verdict"

    def check(self) -> None:
        """Fail the test, or skip it if no target shows this tensor or answers this scenario."""
        report = self.report()
        if self.key:
            lines, unjudged = _tensor_failures(report, self.key)
        elif self.scenario:
            lines, unjudged = _scenario_failures(report, self.scenario)
        else:
            lines, unjudged = [] if report.passed else [str(report)], ""
        if lines:
            pytest.fail("\n".join(lines), pytrace=False)
        if unjudged:
            ran = any(result.comparisons for result in report.targets)
            pytest.skip(unjudged if ran else "no target ran; the verdict's case says why")

    def __repr__(self) -> str:
        return f"Case({self.name})"


def _tensor_failures(report: Report, key: Key) -> tuple[list[str], str]:
    """The lines of a failure; and, if nothing was compared, why."""
    lines, compared = [], False
    for result in report.targets:
        comparisons = [item for item in result.comparisons if item.key == key]
        compared |= bool(comparisons)
        if failed := [item for item in comparisons if not item.passed]:
            lines.append(f"{result.name}: {key} differs")
            if key != result.first_divergence:
                worst = max(failed, key=lambda item: item.ratio)
                lines += [
                    f"    {line}" for line in wording.mismatch_lines(worst, result.batch or report.subject)
                ]
            lines += diagnosis_lines(result, report.subject)
    return lines, "" if compared else "no module shows this tensor"


def _scenario_failures(report: Report, name: str) -> tuple[list[str], str]:
    """The lines of a failure; and, if no target passed, why."""
    found = [(result, item) for result in report.targets for item in result.scenarios if item.name == name]
    lines = []
    for result, item in found:
        if item.status == FAILED:
            lines.append(f"{result.name}: fails scenario {name}")
            lines += [f"  {failure.key} differs" for failure in item.failures[:1] if result.scenario != name]
            lines += diagnosis_lines(result, report.subject)
    if any(item.status == PASSED for _, item in found):
        return lines, ""
    refusals = "; ".join(f"{result.name} refused it: {item.reason}" for result, item in found)
    return lines, refusals or "no target can be given this scenario"


def cases_for(
    folder: Path, *targets: TargetLike, target: TargetLike | None = None, **options: Any
) -> list[Case]:
    """A target's file is looked for in `folder` first."""
    try:
        inspect.signature(check).bind(**options)
    except TypeError as error:
        raise InputError(
            f"The parity marker {error}. Give the keywords of bert_parity.parity.check."
        ) from None
    everyone = [_beside(folder, item) for item in (*targets, target) if item is not None]
    options |= {name: _beside(folder, options[name]) for name in ("reference", "inputs") if name in options}
    if _is_of_any_architecture(everyone, options):  # Which has no layers to list.
        return [Case(cache(lambda: check(*everyone, **options)))]
    settings = Settings(
        seed=options.get("seed", 0),
        mapping=read_mapping(options.get("mapping")),
        keep_weights=options.get("keep_weights", False),
    )
    fixture = choose_fixture(settings, **{name: options.pop(name, None) for name in _SOURCES})
    report = cache(lambda: check(*everyone, fixture=fixture, **options))
    keys = []
    for layer in range(fixture.config.num_hidden_layers):
        shown = fixture.architecture.at(layer)
        keys += [Key(layer, FORWARD, name) for name in shown.forward_order[1:]]
        keys += [
            Key(layer, BACKWARD, name) for name in shown.backward_order[1:] if not options.get("forward_only")
        ]
    keys = sorted((key for key in keys if key.name not in _NO_CASE), key=lambda key: key.order)
    picked = joined_names(options.get("scenarios", DEFAULT)), joined_names(options.get("skip_scenarios", ""))
    plans, _ = chosen_plans(fixture, settings.seed, *picked)
    return [
        *(Case(report, key) for key in keys),
        *(Case(report, scenario=plan.name) for plan in plans),
        Case(report),
    ]


def _is_of_any_architecture(targets: list[TargetLike], options: dict[str, Any]) -> bool:
    reference, inputs, checkpoint = (options.get(name) for name in ("reference", "inputs", "checkpoint"))
    lineup = Lineup.of([Target.of(item) for item in targets], reference and Target.of(reference))
    lineup = with_stock_reference(lineup, inputs, checkpoint)
    if lineup.reference is None:
        return False
    with contextlib.closing(Pool(lineup.everyone, options.get("python"))) as pool:
        return is_generic(pool, lineup, Settings(), inputs, checkpoint)


def _beside(folder: Path, target: TargetLike) -> TargetLike:
    if isinstance(target, str) and (folder / (target.rpartition(":")[0] or target)).is_file():
        return str(folder / target)
    return target
