"""The runs that make up an encoder's trace, whatever its runtime."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, replace

from bert_parity.fixtures.scenarios.batches import with_words_as_padding
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.probes import probe_fixture, staged_fixture
from bert_parity.parity.core.tensors import (
    CHAIN,
    FORWARD,
    ISOLATED,
    PROBE,
    ROUNDED,
    ROUNDED_ALONE,
    ROUNDED_REPADDED,
    ROUNDED_WEIGHTS,
    Key,
)
from bert_parity.parity.core.trace import STAGE, STILL, Header, Trace, TraceWriter
from bert_parity.parity.runners.dropout import record_trials
from bert_parity.parity.runners.returned import record_survey
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner, opened
from bert_parity.parity.runners.scenarios import SuiteRecorder, changed_tensors, perform
from bert_parity.parity.runners.spec import Job, Target

_MOST_STAGED = 2**25  # Parameters.


def record(target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header) -> None:
    if job.settings.dropout and (job.own_dropout or not target.fused):
        with opened(target, fixture, job, job.settings.dropout) as runner:
            header.own_dropout = job.own_dropout or not runner.replays_dropout
        del runner
    if not header.own_dropout:
        _record_runs(target, fixture, job, writer, header)
        return
    _record_runs(target, fixture, replace(job, settings=replace(job.settings, dropout=None)), writer, header)
    if not (job.only_scenarios or job.float64):
        record_trials(target, fixture, job, writer, header)


def _record_runs(target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header) -> None:
    suite = SuiteRecorder(target, fixture.with_call(PLAIN), job, writer, header)
    with opened(target, fixture, job, job.settings.dropout) as runner:
        runner.load(remember_initial=not job.only_scenarios)
        header.forward_only |= not runner.has_gradients
        chain = None if job.only_scenarios else _record_fixture(runner, target, fixture, job, writer, header)
        # A user's model may have packed its weights at its first call, so other weights go into a new one.
        anew = not target.built_in and runner.takes(Scenario(PROBE, fixture, other_weights=True))
        if chain and not anew:
            for case, other in _with_other_weights(chain):
                _run_on(runner, chain, case, other)
        suite.run_on(runner)
        runner.describe(header)
        record_survey(runner, fixture.with_call(PLAIN), job, writer, header)
    del runner  # Or it would be in memory beside the next.
    if chain and anew:
        for case, other in _with_other_weights(chain):
            _run_anew(target, chain, case, other)
    if chain and not header.repeatable:
        _record_without_dropout(target, chain)
    suite.run_the_rest()


def _record_fixture(
    runner: Runner, target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header
) -> Run:
    """All the runs on the fixture's own batch. Returns the CHAIN."""
    if fixture.call != PLAIN and not runner.takes(Scenario(CHAIN, fixture)):
        header.not_checked.append("the way of calling that the fixture asks for, which it cannot be given")
        fixture = fixture.with_call(PLAIN)
    header.forward_only |= fixture.call.no_gradients
    chain = Run(job, Scenario(CHAIN, fixture, backward=not header.forward_only), writer, CHAIN)
    output = perform(runner, chain)
    header.changed = changed_tensors(chain)
    plain, fixture = fixture.call == fixture.call.modes, fixture.with_call(fixture.call.modes)
    chain = replace(chain, scenario=replace(chain.scenario, fixture=fixture))
    runner.record_weights(chain)
    if not target.built_in and not job.settings.dropout:
        first = output.tobytes() if plain else _output_again(runner, chain)
        header.repeatable = _output_again(runner, chain) == first
    _run_each_layer(runner, chain, ISOLATED)
    if runner.quantisation:
        header.quantisation = asdict(runner.quantisation)
        _record_rounded(runner, chain)
    return chain


def _with_other_weights(chain: Run) -> Iterator[tuple[str, Fixture]]:
    yield PROBE, probe_fixture(chain.fixture, chain.job.settings.precision)
    for active in range(chain.depth if _needs_stages(chain) else 0):
        yield f"{STAGE}{active}", staged_fixture(chain.fixture, active)


def _run_each_layer(runner: Runner, chain: Run, case: str) -> None:
    if chain.job.feeds and runner.takes_feeds:
        with contextlib.closing(Trace(chain.job.feeds)) as feeds:
            runner.run(replace(chain, case=case, feeds=feeds, differentiated=set()))


def _record_rounded(runner: Runner, chain: Run) -> None:
    for key, array in runner.rounded_weights.items():
        chain.writer.write(ROUNDED_WEIGHTS, key, array)
    with runner.rounding():
        runner.run(replace(chain, case=ROUNDED))
        _run_each_layer(runner, chain, ROUNDED_ALONE)
        repadded = Scenario(ROUNDED_REPADDED, with_words_as_padding(chain.fixture), observed=False)
        if runner.quantisation and runner.quantisation.static and runner.takes(repadded):
            runner.run(Run(chain.job, repadded, chain.writer, ROUNDED_REPADDED))


def _output_again(runner: Runner, chain: Run) -> bytes:
    """With dropout off, so that even a mask that is the same each time shows.

    In a check without gradients that would take PyTorch off its fast paths, and so change the bits.
    """
    with runner.dropout_disabled() if chain.backward else contextlib.nullcontext():
        return runner.run(Run(chain.job, Scenario(CHAIN, chain.fixture), chain.writer, None)).tobytes()


def _needs_stages(chain: Run) -> bool:
    """Whether the model hid where its layers end, and is small enough to be loaded once for each."""
    shown = [chain.has(Key(layer, FORWARD, "output")) for layer in range(chain.depth - 1)]
    size = sum(array.size for array in chain.fixture.weights.values())
    return bool(shown) and not any(shown) and size <= _MOST_STAGED and not chain.fixture.architecture.owners


def _run_on(runner: Runner, chain: Run, case: str, fixture: Fixture) -> None:
    """A forward run, on other weights unless `fixture` is the check's own."""
    scenario = Scenario(case, fixture, other_weights=fixture is not chain.fixture)
    if runner.takes(scenario):
        runner.run(Run(chain.job, scenario, chain.writer, case))


def _run_anew(target: Target, chain: Run, case: str, fixture: Fixture) -> None:
    with opened(target, chain.fixture, chain.job, chain.job.settings.dropout) as runner:
        runner.load()
        _run_on(runner, chain, case, fixture)


def _record_without_dropout(target: Target, chain: Run) -> None:
    """If the model's randomness is dropout, the difference goes when dropout does."""
    with opened(target, chain.fixture, chain.job, 0.0) as runner, runner.dropout_disabled():
        runner.load()
        _run_on(runner, chain, STILL + CHAIN, chain.fixture)
        _run_on(runner, chain, STILL + PROBE, probe_fixture(chain.fixture, chain.job.settings.precision))
