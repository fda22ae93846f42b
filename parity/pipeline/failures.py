"""After the verdict on a target that failed: running it again, on one scenario at a time."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.io.fixture_file import save_fixture
from bert_parity.fixtures.model.embeddings import embed
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import OWN
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.outer_inputs import TOKEN_TYPES
from bert_parity.parity.core.probes import with_embeddings
from bert_parity.parity.core.results import FAILED, PASSED, Finding, Result, ScenarioResult, SmallestFailure
from bert_parity.parity.core.tensors import BACKWARD, CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.diagnosis.shrink import shrink

# Runs one scenario on a new model, and judges it. None if there is no verdict.
RunAlone = Callable[[Scenario], ScenarioResult | None]

_SHRINKING_SECONDS = 90
_MOST_RETRIED = 4


def first_to_fail_alone(failed: Sequence[Scenario], run_alone: RunAlone) -> Scenario | None:
    """A model that keeps state can fail a scenario only because of those that came before it."""
    for scenario in failed[:_MOST_RETRIED]:
        if (result := run_alone(scenario)) and result.status == FAILED:
            return scenario
    return None


def smallest_failure(
    scenario: Scenario,
    failures: Sequence[Comparison],
    header: Header,
    run_alone: RunAlone,
    model: Fixture | None,
) -> SmallestFailure:
    """`failures` are the scenario's own. `model` is as in `shrink`."""
    deadline, late = time.monotonic() + _SHRINKING_SECONDS, []

    def trial(candidate: Scenario) -> bool | None:
        if time.monotonic() > deadline:
            late.append(candidate.name)
            return None
        result = run_alone(candidate)
        return {FAILED: True, PASSED: False}.get(result.status) if result else None

    if any(item.key.direction == FORWARD for item in failures):
        scenario = replace(scenario, backward=False)
    smallest, boundaries = shrink(scenario, trial, model)
    boundaries += (
        [f"may not be the smallest: the search stopped after {_SHRINKING_SECONDS} s"] if late else []
    )
    return SmallestFailure(as_fixture(smallest, header), boundaries)


def save_failure(report: Result, path: str | os.PathLike[str]) -> str | None:
    """Write the smallest failure of the first target that has one, and return that target's name."""
    for target in report.targets:
        if target.smallest:
            save_fixture(target.smallest.fixture, path)
            return target.name
    return None


def unshrunk(fixture: Fixture, why: str) -> SmallestFailure:
    return SmallestFailure(fixture, [f"was not shrunk, since {why}"])


def own_scenario(fixture: Fixture, header: Header) -> Scenario:
    """The fixture's own batch, as the target of this header was given it."""
    whole = with_embeddings(fixture) if header.embedded else fixture
    generated, from_ids = whole is not fixture, False
    if whole.tokens and "embeddings.word.weight" in whole.outer_weights and not generated:
        embeddings = embed(whole.tokens, whole.outer_weights, whole.config.layer_norm_eps)
        from_ids = np.array_equal(embeddings, whole.hidden_states)
    return Scenario(
        OWN,
        whole,
        not header.forward_only,
        other_hidden_states=not from_ids,
        generated=generated,
        observed=False,
    )


def shows_from_outside(failure: Comparison) -> bool:
    """Whether a scenario, which records no inner tensor, would show this failure of the fixture's."""
    key = failure.key
    returned = key.direction == FORWARD and (key.name == "encoder.output" or not key.in_encoder)
    gradient = (
        key.direction == BACKWARD and key.in_encoder and (key.is_parameter or key.name == "encoder.input")
    )
    return failure.case == CHAIN and (returned or gradient)


def as_fixture(scenario: Scenario, header: Header) -> Fixture:
    """One on which a check calls this header's target just as the scenario did."""
    fixture = replace(scenario.fixture, source=f"{scenario.fixture.source}, scenario {scenario.name}")
    if not scenario.generated:
        return fixture
    if not header.embedded:
        return fixture.without_embeddings()
    # Drawn embeddings are BERT's. These two are the allowances that other families get for that.
    outer = {name: table for name, table in fixture.outer_weights.items() if name != TOKEN_TYPES}
    given = fixture.call.given_positions or header.embedded.get("given_positions", False)
    return replace(
        fixture,
        outer_weights=fixture.outer_weights if header.embedded.get("token_type") else outer,
        call=replace(fixture.call, given_positions=given),
    )


def changed_findings(names: Sequence[str], depth: int) -> list[Finding]:
    """For each of the caller's tensors that was not the same afterwards."""
    places = {
        "upstream": (
            Key(depth - 1, BACKWARD, "encoder.output"),
            "The backward pass changed the gradient that it was given",
        ),
        "output": (
            Key(depth - 1, FORWARD, "encoder.output"),
            "The next call overwrote the tensor that was returned",
        ),
    }
    findings = []
    for name in names:
        key, detail = places.get(
            name, (Key(0, FORWARD, "encoder.input"), f"The model changed the caller's {name}")
        )
        if name == "output":
            findings.append(Finding(key, "output-overwritten", detail, "Return a new tensor from each call"))
        else:
            findings.append(Finding(key, "input-changed", detail, "Work on a copy, and not in place"))
    return findings
