"""Encoders in training: the workload of `train`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.core.memory import require_memory
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import FAILED, PASSED, Result, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout, forward_operations
from bert_parity.parity.pipeline.encoder import oracle_for
from bert_parity.parity.pipeline.stages import Lineup, Started, Traces, Workload
from bert_parity.parity.runners.pool import Pool, Progress
from bert_parity.parity.runners.spec import Job
from bert_parity.parity.training import stepping
from bert_parity.parity.training.allowances import Allowances
from bert_parity.parity.training.oracles import train_twins
from bert_parity.parity.training.task import WATCHED, Recipe, watched_elements


@dataclass(frozen=True)
class Training:
    """What was trained, and what a correct run gives."""

    fixture: Fixture
    recipe: Recipe
    allowances: Allowances


class TrainingWorkload(Workload[Training]):
    def __init__(self, fixture: Fixture, settings: Settings, recipe: Recipe) -> None:
        settings.refuse_float8("train")
        if settings.forward_only:
            raise InputError("--forward-only leaves nothing to train. Leave it out.")
        super().__init__(settings)
        self._fixture, self._recipe = _without_empty_sequences(fixture), recipe
        self._oracle = oracle_for(self._fixture, self.settings)
        _require_memory(self._fixture, recipe, self._oracle.xp is np)

    def start(self, pool: Pool, lineup: Lineup) -> Started:
        fixture, job = (
            self._fixture,
            Job(self.settings, recorder=stepping.__name__, options=asdict(self._recipe)),
        )
        # Enough for one slow core, in half precision.
        timeout = round(
            default_timeout(fixture) + self._recipe.steps * (1 + forward_operations(fixture) / 1e8)
        )
        return {target.name: pool.submit(target, fixture, job, timeout) for target in lineup.targets}

    def judge(self, traces: Traces, progress: Progress) -> Result[Training]:
        fixture, recipe, seed = self._fixture, self._recipe, self.settings.seed
        initial = {
            name: fixture.weights[name].take(at) for name, at in watched_elements(fixture, seed).items()
        }
        allowances = Allowances(train_twins(self._oracle, recipe, seed, progress), initial)
        if not allowances.resolution.min() < 1:
            raise InputError(
                f"At a learning rate of {recipe.learning_rate:g} the weights move less than they may drift, "
                "so no target could fail. Give another --learning-rate, or a wider --dtype."
            )
        results = []
        for name, trace in traces().items():
            drift = allowances.judge(stepping.read_history(trace, fixture))
            results.append(
                TargetResult(name, FAILED if drift.divergence else PASSED, trace.header, drift=drift)
            )
        training = Training(fixture, recipe, allowances)
        return Result(training, self.settings, results, not_checked=list(self._gaps(allowances.resolution)))

    def _gaps(self, resolution: np.ndarray) -> Iterator[str]:
        share = f"{resolution[-1]:.1e} of a typical parameter's movement"
        yield f"drift within the allowance: at the end, {share}"
        if resolution[-1] >= 1:
            last = np.flatnonzero(resolution < 1)[-1] + 1
            why = "correct runs part company there. Use a smaller --learning-rate"
            yield f"anything after step {last}: {why}"
        yield f"before the last step, all but {WATCHED} elements of each parameter"
        if self._recipe.optimizer != "sgd":
            name, remedy = (
                {"adamw": "AdamW", "lamb": "LAMB"}[self._recipe.optimizer],
                "--optimizer sgd shows them",
            )
            yield f"gradients that are off by a factor, which {name} mostly divides out; {remedy}"
        if not self.settings.dropout:
            yield "dropout; give --dropout"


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
