"""Scenarios in an HDF5 file: a job's, or a trace's. docs/checking.md describes the entries.

Of a scenario's model, only what differs from the check's fixture is stored.
"""

import json
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import h5py
import numpy as np

from bert_parity.fixtures.formats.safe_hdf5 import read_numbers, text_attribute
from bert_parity.fixtures.model.config import resolve_config
from bert_parity.fixtures.model.embeddings import Tokens
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.fixtures.scenarios.call import Call
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import generate_outer_weights
from bert_parity.fixtures.scenarios.scenario import Scenario

_BATCH = ("hidden_states", "mask", "output_gradient")
_FLAGS = [item.name for item in fields(Scenario) if item.type is bool]


def write_scenarios(file: h5py.File, scenarios: Sequence[Scenario], fixture: Fixture) -> None:
    models: dict[tuple[int, bool], str] = {}
    for number, scenario in enumerate(scenarios):
        batch, group = scenario.fixture, file.create_group(f"scenarios/{number}")
        model = models.setdefault((id(batch.weights), scenario.generated), str(number))
        facts = {name: getattr(scenario, name) for name in ("name", *_FLAGS)}
        facts |= {"call": scenario.call.departures(), "model": model}
        arrays = {name: getattr(batch, name) for name in _BATCH} | (
            vars(batch.tokens) if batch.tokens else {}
        )
        if model == str(number):
            facts |= {"config": batch.config.to_dict(), "whole": bool(batch.outer_weights)}
            changed = (
                name for name, array in batch.weights.items() if array is not fixture.weights.get(name)
            )
            arrays |= {f"weights/{name}": batch.weights[name] for name in changed}
        group.attrs["scenario"] = np.bytes_(json.dumps(facts).encode())
        group.update(arrays)


def read_scenarios(file: h5py.File, fixture: Fixture) -> list[Scenario]:
    scenarios, models = [], dict[str, Fixture]()
    for number in map(str, range(len(file.get("scenarios", ())))):
        group = file[f"scenarios/{number}"]
        facts = json.loads(text_attribute(group, "scenario"))
        batch: dict[str, Any] = {name: read_numbers(group, name) for name in _BATCH}
        ids = [read_numbers(group, item.name) for item in fields(Tokens) if item.name in group]
        batch["tokens"] = Tokens(*ids) if ids else None
        if facts["model"] == number:
            models[number] = _model(group, facts, batch, fixture)
        called = models[facts["model"]].with_batch(**batch).with_call(Call(**facts["call"]))
        flags = {name: bool(facts[name]) for name in _FLAGS if name in facts}
        scenarios.append(Scenario(str(facts["name"]), called, **flags))
    return scenarios


def _model(group: h5py.Group, facts: dict[str, Any], batch: dict[str, Any], fixture: Fixture) -> Fixture:
    config = resolve_config(facts["config"], group.file.filename)
    stored = {name: read_numbers(group, f"weights/{name}") for name in group.get("weights", ())}
    if config == fixture.config and not stored and not facts["generated"]:
        return fixture
    known = {**fixture.weights, **stored}
    weights = {name: known[name] for name in architecture_of(config).encoder_shapes(config)}
    outer = generate_outer_weights(config, 0) if facts["generated"] else fixture.outer_weights
    outer = outer if facts["whole"] else {}
    return replace(fixture, config=config, weights=weights, outer_weights=outer, call=Call(), **batch)
