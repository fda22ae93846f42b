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
from bert_parity.parity.api import Report, TargetLike, check
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import BACKWARD, BACKWARD_ORDER, FORWARD, FORWARD_ORDER, UNSEEN, Key
from bert_parity.parity.generic.choosing import is_generic, with_stock_reference
from bert_parity.parity.pipeline.inputs import choose_fixture, read_mapping
from bert_parity.parity.pipeline.stages import Lineup
from bert_parity.parity.reports import wording
from bert_parity.parity.reports.text import diagnosis_lines
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Target

_SOURCES = ("preset", "checkpoint", "fixture", "text", "layers")
# The verdict's case covers these. Most repeat a neighbour, and few models show them.
_NO_CASE = {*UNSEEN, "ffn.norm", "embeddings.output", "pooler.output", "encoder.input", "encoder.output"}


@dataclass(frozen=True)
class Case:
    """One tensor of one layer, in all targets. Without a `key`, the verdict on the whole check."""

    report: Callable[[], Report]
    key: Key | None = None

    @property
    def name(self) -> str:
        return f"layer{self.key.layer}-{self.key.direction}-{self.key.name}" if self.key else "verdict"

    def check(self) -> None:
        """Fail the test, or skip it if no target shows this tensor."""
        report = self.report()
        if self.key is None:
            if not report.passed:
                pytest.fail(str(report), pytrace=False)
            return
        lines, compared = [], False
        for result in report.targets:
            comparisons = [item for item in result.comparisons if item.key == self.key]
            compared |= bool(comparisons)
            if failed := [item for item in comparisons if not item.passed]:
                mismatch = wording.mismatch_lines(max(failed, key=lambda item: item.ratio), report.subject)
                lines.append(f"{result.name}: {self.key} differs")
                lines += [] if self.key == result.first_divergence else [f"    {line}" for line in mismatch]
                lines += diagnosis_lines(result, report.subject)
        if lines:
            pytest.fail("\n".join(lines), pytrace=False)
        if not compared:
            ran = any(result.comparisons for result in report.targets)
            pytest.skip(
                "no module shows this tensor" if ran else "no target ran; the verdict's case says why"
            )

    def __repr__(self) -> str:
        return f"Case({self.name})"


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
    orders = {FORWARD: FORWARD_ORDER[2:], BACKWARD: () if options.get("forward_only") else BACKWARD_ORDER[1:]}
    keys = [
        Key(layer, direction, name)
        for layer in range(fixture.config.num_hidden_layers)
        for direction, names in orders.items()
        for name in names
        if name not in _NO_CASE
    ]
    return [*(Case(report, key) for key in sorted(keys, key=lambda key: key.order)), Case(report)]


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
