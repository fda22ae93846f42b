"""The check from Python."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import joined_names
from bert_parity.parity.core.results import FixtureSummary, Result
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.generic.choosing import choose_workload, with_stock_reference
from bert_parity.parity.pipeline import failures
from bert_parity.parity.pipeline.inputs import read_mapping
from bert_parity.parity.pipeline.stages import Lineup, run
from bert_parity.parity.reports.text import describe
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Target

PathLike = str | os.PathLike[str]
TargetLike = PathLike | Callable[..., Any]


class Report(Result[FixtureSummary]):
    """The outcome of a check. `str(report)` is what the command line prints."""

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"Report({', '.join(f'{item.name} {item.status}' for item in self.targets)})"


def check(
    *targets: TargetLike,
    preset: str | None = None,
    checkpoint: PathLike | None = None,
    fixture: Fixture | PathLike | None = None,
    text: PathLike | None = None,
    layers: int | None = None,
    reference: TargetLike | None = None,
    dtype: str = "float32",
    device: str = "auto",
    dropout: float | None = None,
    seed: int = 0,
    mask: str = "auto",
    mapping: Mapping[str, str | None] | PathLike | None = None,
    keep_weights: bool = False,
    forward_only: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    python: Mapping[str, str] | None = None,
    timeout: float | None = None,
    scenarios: str | Sequence[str] = "default",
    skip_scenarios: str | Sequence[str] = (),
    save_failure: PathLike | None = None,
    inputs: Any = None,
) -> Report:
    """What `bert-parity check` does, with its options as keywords.

    A target is a built-in's name or "FILE.py:FUNCTION", which runs in a process of its own; or a function of
    the config, or a model, which runs in this one. A model's weights, dtype and mode are changed.
    A `reference` with no parameter, or with `inputs`, may be of any architecture. `inputs` is a file,
    arrays or tensors in a tuple or a mapping, or a function that returns them.
    Bad input raises `InputError`; a mismatch or a target that could not run is in the report.
    """
    names = read_mapping(mapping, roles=reference is None)
    picked = joined_names(scenarios), joined_names(skip_scenarios)
    settings = Settings(
        dtype, device, dropout, seed, mask, names, keep_weights, forward_only, rtol, atol, *picked
    )
    lineup = Lineup.of(
        [Target.of(item) for item in targets], None if reference is None else Target.of(reference)
    )
    lineup = with_stock_reference(lineup, inputs, checkpoint)
    with contextlib.closing(Pool(lineup.everyone, python, timeout)) as pool:
        sources = {
            "preset": preset,
            "checkpoint": checkpoint,
            "fixture": fixture,
            "text": text,
            "layers": layers,
        }
        report = run(
            pool, lineup, choose_workload(pool, lineup, settings, inputs, save_failure is not None, **sources)
        )
    if save_failure is not None:
        failures.save_failure(report, save_failure)
    return Report(**vars(report))


def assert_parity(*targets: TargetLike, **options: Any) -> Report:
    """`check`, raising `AssertionError` with the report's text unless every target passed."""
    __tracebackhide__ = True
    report = check(*targets, **options)
    if not report.passed:
        raise AssertionError(f"\n{report}")
    return report
