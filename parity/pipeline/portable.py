"""Traces that travel: each carries its fixture, so that it can be judged on any machine."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import h5py

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.formats.safe_hdf5 import create_hdf5, open_hdf5, text_attribute
from bert_parity.fixtures.io.fixture_file import load_fixture, save_fixture
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import ALL, names_in
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.fixtures.scenarios.suite import Suite
from bert_parity.parity.core.results import FixtureSummary, Result
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.suite_file import read_scenarios, write_scenarios
from bert_parity.parity.core.trace import FORMAT, Trace
from bert_parity.parity.pipeline.encoder import EncoderWorkload
from bert_parity.parity.pipeline.stages import assess

PathLike = str | os.PathLike[str]

_FIXTURE = "fixture"


def export_trace(trace: Trace, fixture: Fixture, path: PathLike, scenarios: Sequence[Scenario] = ()) -> None:
    with tempfile.TemporaryDirectory(prefix="bert-parity-") as folder, create_hdf5(path) as out:
        save_fixture(fixture, stored := Path(folder, "fixture.h5"))
        with h5py.File(trace.path) as tensors, h5py.File(stored) as inputs:
            _copy(tensors, out)
            _copy(inputs, out.create_group(_FIXTURE))
        write_scenarios(out, [item for item in scenarios if item.name in trace.header.scenarios], fixture)


def is_trace(path: PathLike) -> bool:
    if not os.path.isfile(path) or not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        return text_attribute(file, "format") == FORMAT


def compare_traces(paths: Sequence[str], settings: Settings) -> Result[FixtureSummary]:
    """Judge each trace against the oracle, and against the first. `settings` has the tolerances."""
    with contextlib.ExitStack() as stack:
        traces = [stack.enter_context(contextlib.closing(Trace(path))) for path in paths]
        for trace in traces[1:]:
            _require_alike(traces[0], trace)
        header = traces[0].header
        try:
            forward_only = all(trace.header.forward_only for trace in traces)
            settings = replace(
                settings,
                dtype=header.dtype,
                dropout=header.dropout,
                seed=header.seed,
                forward_only=forward_only,
            )
        except (InputError, TypeError) as error:
            raise InputError(f"{paths[0]}: its header is damaged ({error}). Record it again.") from None
        fixture = _fixture_of(traces[0])
        targets = [trace.header.target for trace in traces]
        names = [
            name if targets.count(name) == 1 else f"{name} ({path})"
            for name, path in zip(targets, paths, strict=True)
        ]
        named = dict(zip(names, traces, strict=True))
        suites = {name: _suite_of(trace, fixture, settings) for name, trace in named.items()}
        return assess(EncoderWorkload(fixture, settings, suites), lambda: named)


def _suite_of(trace: Trace, fixture: Fixture, settings: Settings) -> Suite:
    """Those that it was recorded on, less any that `settings` leaves out. Version 1 has none."""
    with open_hdf5(trace.path) as file:
        scenarios = read_scenarios(file, fixture)
    if {item.name for item in scenarios} != trace.header.scenarios.keys():
        raise InputError(f"{trace.path}: some of its scenarios are missing. Record it again.")
    left_out = (names_in(ALL) - names_in(settings.scenarios)) | names_in(
        settings.skip_scenarios, "--skip-scenarios"
    )
    return Suite([item for item in scenarios if item.name not in left_out])


def _require_alike(first: Trace, other: Trace) -> None:
    def facts(trace: Trace) -> dict[str, object]:
        header = trace.header
        return {
            "fixtures": header.fixture_hash,
            "dtypes": header.dtype,
            "dropout rates": header.dropout or 0,
            "dropout seeds": header.seed if header.dropout else 0,
        }

    for (what, ours), theirs in zip(facts(first).items(), facts(other).values(), strict=True):
        if ours != theirs:
            raise InputError(
                f"{first.path} and {other.path} come from different {what} "
                f"({ours!s:.12} and {theirs!s:.12}). Record both with one --fixture and the same options."
            )


def _fixture_of(trace: Trace) -> Fixture:
    with tempfile.TemporaryDirectory(prefix="bert-parity-") as folder:
        stored = Path(folder, "fixture.h5")
        with open_hdf5(trace.path) as file, h5py.File(stored, "w") as out:
            _copy(file[_FIXTURE], out)
            source = text_attribute(out, "source")
        try:
            fixture = load_fixture(stored)
        except InputError as error:
            raise InputError(str(error).replace(str(stored), f"{trace.path}: its fixture")) from None
    if fixture.content_hash != trace.header.fixture_hash:
        raise InputError(f"{trace.path}: it holds another fixture than it was recorded on. Record it again.")
    return replace(fixture, source=source)


def _copy(source: h5py.Group, destination: h5py.Group) -> None:
    destination.attrs.update(source.attrs)
    for name in source:
        source.copy(name, destination)
