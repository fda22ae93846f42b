"""A training check from start to finish."""

from dataclasses import asdict, dataclass, field, replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.core.memory import require_memory
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import ERROR, FAILED, PASSED, SKIPPED
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout, forward_operations
from bert_parity.parity.pipeline.encoder import Lineup, on_this_machine, oracle_for
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.recorder import RunFailure
from bert_parity.parity.training.allowances import Allowances, Drift
from bert_parity.parity.training.oracles import train_twins
from bert_parity.parity.training.stepping import read_history
from bert_parity.parity.training.task import WATCHED, Recipe, watched_elements


@dataclass(frozen=True)
class Result:
    """One target. If it did not run, `reason` says why and `output` is the end of what it printed."""

    name: str
    status: str
    backend: str | None = None
    drift: Drift | None = None
    reason: str = ""
    output: str = ""


@dataclass(frozen=True)
class TrainingReport:
    fixture: Fixture
    settings: Settings
    recipe: Recipe
    allowances: Allowances
    results: list[Result] = field(default_factory=list)

    @property
    def drifts(self) -> dict[str, Drift]:
        return {result.name: result.drift for result in self.results if result.drift}

    @property
    def exit_status(self) -> int:
        statuses = {result.status for result in self.results}
        return 1 if FAILED in statuses else 2 if ERROR in statuses or PASSED not in statuses else 0


def timeout_for(fixture: Fixture, recipe: Recipe) -> float:
    """Enough for one slow core, in half precision."""
    return round(default_timeout(fixture) + recipe.steps * (1 + forward_operations(fixture) / 1e8))


def run_training(
    pool: Pool, lineup: Lineup, fixture: Fixture, settings: Settings, recipe: Recipe
) -> TrainingReport:
    if settings.forward_only:
        raise InputError("--forward-only leaves nothing to train. Leave it out.")
    settings, fixture = on_this_machine(settings), _without_empty_sequences(fixture)
    oracle = oracle_for(fixture, settings)
    _require_memory(fixture, recipe, oracle.xp is np)
    futures = {
        target.name: pool.submit(target, fixture, settings, training=asdict(recipe))
        for target in lineup.targets
    }
    initial = {
        name: fixture.weights[name].take(elements)
        for name, elements in watched_elements(fixture, settings.seed).items()
    }
    with np.errstate(all="ignore"):
        allowances = Allowances(train_twins(oracle, recipe, settings.seed, pool.progress), initial)
        if not allowances.resolution.min() < 1:
            raise InputError(
                f"At a learning rate of {recipe.learning_rate:g} the weights move less than they may drift, "
                "so no target could fail. Give another --learning-rate, or a wider --dtype."
            )
        report = TrainingReport(fixture, settings, recipe, allowances)
        for name, future in futures.items():
            outcome = future.result()
            if isinstance(outcome, RunFailure):
                needed = outcome.status == SKIPPED and (lineup.by_name or name in lineup.required)
                status = ERROR if needed else outcome.status
                report.results.append(Result(name, status, reason=outcome.reason, output=outcome.output))
            else:
                drift = allowances.judge(read_history(outcome, fixture))
                status = FAILED if drift.divergence else PASSED
                report.results.append(Result(name, status, outcome.header.backend, drift))
    pool.forget()
    return report


def _without_empty_sequences(fixture: Fixture) -> Fixture:
    """They have nothing to learn from, and a stock encoder's NaN for one would reach its weights."""
    kept = fixture.lengths > 0
    if kept.all():
        return fixture
    arrays = {name: getattr(fixture, name)[kept] for name in ("hidden_states", "mask", "output_gradient")}
    return replace(fixture.without_embeddings(), **arrays)


def _require_memory(fixture: Fixture, recipe: Recipe, oracle_on_host: bool) -> None:
    config, weights = fixture.config, sum(array.size for array in fixture.weights.values())
    needed = 32 * recipe.steps * WATCHED * len(fixture.weights) + 20 * weights
    if oracle_on_host:
        saved = int(fixture.lengths.sum()) * (8 * config.hidden_size + 2 * config.intermediate_size)
        needed += 64 * weights + 8 * config.num_hidden_layers * saved
    require_memory(needed, f"{fixture.source}: {recipe.steps} steps", "Use fewer --steps or --layers.")
