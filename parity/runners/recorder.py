"""Running one target on a fixture, in this process, and writing its trace."""

import contextlib
import os
import platform
import sys
import sysconfig
import traceback
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line, some_of
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.probes import probe_fixture, staged_fixture
from bert_parity.parity.core.results import ERROR, SKIPPED
from bert_parity.parity.core.tensors import CHAIN, FORWARD, ISOLATED, PROBE, Key
from bert_parity.parity.core.trace import STAGE, STILL, Header, Trace, TraceWriter, writing
from bert_parity.parity.runners.building import built
from bert_parity.parity.runners.models import Model
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.spec import CannotRun, Job, Target
from bert_parity.parity.runners.weights import Parameters

_FRAMES_SHOWN = 4
_MOST_STAGED = 2**25  # Parameters.


@dataclass(frozen=True)
class RunFailure:
    """Why there is no trace. `status` is ERROR, or SKIPPED for a target that cannot run here."""

    status: str
    reason: str
    output: str = ""


def try_to_record(target: Target, fixture: Fixture, job: Job) -> RunFailure | None:
    try:
        record(target, fixture, job)
    except CannotRun as error:
        return RunFailure(SKIPPED, str(error))
    except InputError as error:
        return RunFailure(ERROR, str(error))
    except (Exception, SystemExit) as error:
        exhausted = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
        what = "ran out of memory" if exhausted else "crashed"
        return RunFailure(ERROR, f"{what}: {type(error).__name__}: {first_line(error)}", _where(error))
    return None


def record(target: Target, fixture: Fixture, job: Job) -> None:
    if job.training is not None:
        from bert_parity.parity.training.stepping import record_training  # It imports this module.

        return record_training(target, fixture, job)
    settings = job.settings
    header = Header(
        target.name,
        fixture.content_hash,
        settings.dtype,
        settings.dropout,
        settings.seed,
        settings.forward_only,
    )
    config = fixture.config if settings.dropout is None else with_dropout(fixture.config, settings.dropout)
    with writing(job.trace) as writer, np.errstate(all="ignore"):
        with built(target, config, job) as (model, header.backend):
            _record_runs(model, target, fixture, job, writer, header)
            describe(model, header)
        if not header.repeatable:
            _record_without_dropout(target, fixture, job, writer)
        writer.finish(header)


def _record_runs(
    model: Model, target: Target, fixture: Fixture, job: Job, writer: TraceWriter, header: Header
) -> None:
    settings = job.settings
    parameters = Parameters(model, fixture, job)
    if target.built_in or not settings.keep_weights:
        if not target.built_in:
            parameters.remember_initial()
        parameters.load(fixture)

    chain = Run(job, fixture, writer, CHAIN, backward=not settings.forward_only)
    output = model.run(chain, parameters.names)
    parameters.record_gradients(chain)
    parameters.record_differing(fixture, writer)
    if chain.backward:
        parameters.record_initial(writer)
        ends = replace(chain, differentiated=set())
        model.differentiate_ends(ends, parameters.names)
        parameters.record_gradients(ends)
    if not target.built_in and not settings.dropout:
        # With dropout off, so that even a mask that is the same each time shows. Without gradients that
        # would take PyTorch off its fast paths, and so change the bits.
        with model.framework.dropout_disabled() if chain.backward else contextlib.nullcontext():
            again = model.run(Run(job, fixture, writer, None), parameters.names)
        header.repeatable = again.tobytes() == output.tobytes()

    if job.feeds and not model.fused:
        with contextlib.closing(Trace(job.feeds)) as feeds:
            isolated = replace(chain, case=ISOLATED, feeds=feeds, differentiated=set())
            model.run(isolated, parameters.names)
        parameters.record_gradients(isolated)
    _record_on(model, parameters, probe_fixture(fixture, job.settings.precision), job, writer, PROBE)
    if _needs_stages(chain):
        for active in range(chain.depth):
            _record_on(model, parameters, staged_fixture(fixture, active), job, writer, f"{STAGE}{active}")

    header.extra_parameters = sorted(f"layer.{key.layer}.{key.name}" for key in parameters.extra.values())
    for names, note in (
        (parameters.frozen if chain.backward else [], "the gradients of frozen parameters: {}"),
        (parameters.without_weights, "parameters that the fixture has no values for: {}"),
        ([] if target.built_in else parameters.names.ignored, "parameters that were left out: {}"),
    ):
        if names:
            header.not_checked.append(note.format(some_of(names, 2)))


def _needs_stages(chain: Run) -> bool:
    """Whether the model hid where its layers end, and is small enough to be loaded once for each."""
    ends = [chain.has(Key(layer, FORWARD, "output")) for layer in range(chain.depth - 1)]
    size = sum(array.size for array in chain.fixture.weights.values())
    return bool(ends) and not any(ends) and size <= _MOST_STAGED


def _record_on(
    model: Model, parameters: Parameters, fixture: Fixture, job: Job, writer: TraceWriter, case: str
) -> None:
    """A forward run on other weights than the check's own."""
    with parameters.kept():
        parameters.load(fixture)
        model.run(Run(job, fixture, writer, case), parameters.names)


def _record_without_dropout(target: Target, fixture: Fixture, job: Job, writer: TraceWriter) -> None:
    """If the model's randomness is dropout, the difference goes when dropout does."""
    with (
        built(target, with_dropout(fixture.config, 0.0), job) as (model, _),
        model.framework.dropout_disabled(),
    ):
        parameters = Parameters(model, fixture, job)
        if not job.settings.keep_weights:
            parameters.load(fixture)
        model.run(Run(job, fixture, writer, STILL + CHAIN), parameters.names)
        _record_on(
            model, parameters, probe_fixture(fixture, job.settings.precision), job, writer, STILL + PROBE
        )


def with_dropout(config: BertConfig, probability: float) -> BertConfig:
    return config.replace(hidden_dropout_prob=probability, attention_probs_dropout_prob=probability)


def describe(model: Model, header: Header) -> None:
    version, header.device, header.tf32 = model.framework.describe()
    header.framework, header.fused = model.framework.name, model.fused
    header.uncertain, header.embedded = sorted(model.uncertain), model.embedded
    header.not_checked += model.not_checked
    header.versions = {"python": platform.python_version(), model.framework.name: version}
    for name in ("numpy", "cupy", "transformers"):
        if module := sys.modules.get(name):
            header.versions[name] = str(module.__version__)
    with contextlib.suppress(metadata.PackageNotFoundError):
        header.versions["bert-parity"] = metadata.version("bert-parity")


def _where(error: BaseException) -> str:
    """The last frames of the user's own code, or failing that of anyone's, and the whole message."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), "<frozen")
    theirs = [
        frame for frame in frames if not frame.filename.startswith(ours) and "-packages" not in frame.filename
    ]
    lines = traceback.format_list((theirs or frames)[-_FRAMES_SHOWN:]) + traceback.format_exception_only(
        error
    )
    return "".join(lines).rstrip()
