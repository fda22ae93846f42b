"""Running the dropout trials of a model that draws its own masks, and recovering those masks."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

import numpy as np

from bert_parity.fixtures.model.parameters import split_name
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import ALL, split_names
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core import dropout_trial
from bert_parity.parity.core.arrays import upload
from bert_parity.parity.core.dropout_trial import (
    ACTIVATION,
    ATTENTION,
    DRAWS,
    EMBEDDING_SITE,
    EVALUATION,
    FIRST_CALL,
    SECOND_CALL,
    Site,
    Trial,
)
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.trace import Header, TraceWriter
from bert_parity.parity.runners.framework import Module
from bert_parity.parity.runners.heartbeat import announce
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import runtime_of, with_dropout
from bert_parity.parity.runners.spec import CannotRun, Job, Target

_HIDDEN = "hidden"


def record_trials(target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header) -> None:
    assert job.settings.dropout
    trials = dropout_trial.trials(job.settings.dropout)
    job = replace(job, settings=replace(job.settings, dropout=0.0))  # Training mode, with no key of ours.
    # A model that keeps its weights, or that the caller built, has rates that the config does not reach.
    both = ALL in split_names(job.settings.scenarios) and not job.settings.keep_weights
    built: WeakSet[Module] = WeakSet()
    for trial in trials if both else trials[:1]:
        announce(f"dropout at {trial.hidden_rate:g}, and at {trial.attention_rate:g} in attention")
        config = with_dropout(fixture.config, trial.hidden_rate)
        config = config.replace(attention_probs_dropout_prob=trial.attention_rate)
        with runtime_of(target).opened(target, fixture, config, job) as runner:
            if not isinstance(runner, ModuleRunner):
                raise CannotRun("it cannot draw dropout masks of its own. Leave out --dropout")
            if runner.module in built:
                return
            built.add(runner.module)
            runner.load()
            whole = with_embeddings(fixture) if header.embedded else fixture
            batch, backward = dropout_trial.trial_batch(whole), not header.forward_only
            scenario = Scenario(trial.name, batch, backward, generated=whole is not fixture)
            _TrialRecorder(runner, trial, Run(job, scenario, writer, None)).record()
        del runner  # Or it would be in memory beside the next.


class _TrialRecorder:
    def __init__(self, runner: ModuleRunner, trial: Trial, run: Run) -> None:
        self._runner, self._trial, self._model_run = runner, trial, run
        self._fixture = run.fixture

    def record(self) -> None:
        self._runner.module.eval()
        still = upload(self._runner.call(self._run(EVALUATION, backward=False, observed=False)), np)
        self._runner.module.train()
        recovered = [
            self._observe(self._run(FIRST_CALL)),
            self._observe(self._run(SECOND_CALL, backward=False)),
        ]
        for number in range(0 if all(recovered) else DRAWS):
            announce(f"dropout, call {number + 1} of {DRAWS}")
            self._draw(self._run(number, observed=False), still)

    def _run(self, call: str | int, backward: bool = True, observed: bool = True) -> Run:
        run = self._model_run
        scenario = replace(run.scenario, backward=backward and run.backward, observed=observed)
        return Run(run.job, scenario, run.writer, self._trial.case(call))

    def _observe(self, run: Run) -> bool:
        """Whether the call's masks were recovered."""
        drawn: list[np.ndarray | None] = []
        run.masks_seen = drawn.append
        self._runner.run(run)
        masks = self._by_site(drawn)
        for site, keep in masks.items():
            known = dropout_trial.real_only(keep, self._fixture.mask)
            run.put(dropout_trial.mask_key(site), known.astype(np.float16))
        return bool(masks)

    def _by_site(self, drawn: Sequence[np.ndarray | None]) -> dict[Site, np.ndarray]:
        """Empty unless the masks have, in order, the shapes of all the sites. A head's may follow them."""
        shaped = [self._shaped(keep) for keep in drawn]
        masks: dict[Site, np.ndarray] = {}
        first = shaped.pop(0) if self._runner.embedded and shaped and shaped[0][0] != ATTENTION else None
        if self._runner.embedded and dropout_trial.has_embedding_site(self._fixture):
            if first is None or first[0] != _HIDDEN:
                return {}
            masks[EMBEDDING_SITE] = first[1]
        names = dropout_trial.site_names(self._fixture.architecture)
        for layer, name in itertools.product(range(self._fixture.config.num_hidden_layers), names):
            if shaped and shaped[0][0] == ACTIVATION and name != ATTENTION:
                masks[layer, ACTIVATION] = shaped.pop(0)[1]
            if not shaped or shaped[0][0] != (ATTENTION if name == ATTENTION else _HIDDEN):
                return {}
            masks[layer, name] = shaped.pop(0)[1]
        return {} if any(kind for kind, _ in shaped) else masks

    def _shaped(self, keep: np.ndarray | None) -> tuple[str, np.ndarray]:
        """The kind of site that a mask fits, and the mask with its sequences first. "" if there is doubt."""
        config, mask = self._fixture.config, self._fixture.mask
        (batch, length), heads = mask.shape, config.num_attention_heads
        if keep is None:
            return "", mask
        if keep.shape in ((batch, heads, length, length), (batch * heads, length, length)):
            return ATTENTION, keep.reshape(batch, heads, length, length)
        kind = {config.intermediate_size: ACTIVATION, config.hidden_size: _HIDDEN}.get(keep.shape[-1])
        arrangements = Arrangements(mask)
        if kind and (arrangement := arrangements.of(keep.shape)) and arrangements.is_certain(keep.shape):
            return kind, keep.reshape(-1, keep.shape[-1])[arrangement.rows]
        return "", mask

    def _draw(self, run: Run, still: np.ndarray) -> None:
        """One more call, whose upstream gradient is the effect that dropout had on its output."""
        fixture, runner = self._fixture, self._runner

        def effect(rows: np.ndarray) -> np.ndarray:
            padded = np.zeros(fixture.hidden_states.shape, np.float32)
            padded[fixture.mask == 1] = upload(rows, np).astype(np.float32) - still
            return padded

        run.upstream = effect
        runner.call(run)
        roles = {role.weight: role for role in dropout_trial.scaling_roles(fixture.architecture)}
        for binding in runner.names.bindings if run.backward else ():
            wanted = [name for name in binding.canonical if split_name(name)[1] in roles]
            if wanted and (gradient := runner.gradient(binding.name)) is not None:
                weight = runner.get_parameter(binding.name)
                products = binding.split(upload(gradient, np).astype(np.float32) * upload(weight, np))
                for name in wanted:
                    layer, short = split_name(name)
                    key = dropout_trial.sensitivity_key(layer or 0, roles[short])
                    run.put(key, np.atleast_1d(products[name].sum(dtype=np.float64)))
