"""The runner of a shipped model that shows only what it returns, as a plain callable does."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import names_in
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.outer_inputs import TOKEN_TYPES
from bert_parity.parity.core.tensors import EMBEDDINGS, FORWARD, OTHER_OUTPUT, POOLED, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.returned import record_outputs
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.shipped import outputs
from bert_parity.parity.runners.shipped.arguments import (
    IDS,
    MASK,
    POSITIONS,
    TYPES,
    Arguments,
    possible_arguments,
    unfillable,
)
from bert_parity.parity.runners.shipped.program import Arrays, Program
from bert_parity.parity.runners.spec import NO_TOKEN_TYPES, CannotRun, Job

EMBEDDED = Key(EMBEDDINGS, FORWARD, "embeddings.output")
_RELATED = 0.5  # A relative error that unrelated vectors exceed.

Result = TypeVar("Result")


class ShippedRunner(Runner):
    def __init__(self, program: Program, fixture: Fixture, job: Job) -> None:
        if job.float64:
            raise CannotRun("a shipped model cannot compute in float64, which a reference needs")
        if job.settings.dropout is not None:
            raise CannotRun("a shipped model has no training mode. Leave out --dropout")
        self._program, self._fixture, self._job = program, fixture, job
        self._pooler: str | None = None  # The name of its output.
        self._not_checked: list[str] = []

    def takes(self, scenario: Scenario) -> bool:
        call, inputs, fixture = scenario.call, self._arguments.inputs, scenario.fixture
        if scenario.other_weights or call.training or call.accumulated:
            return False
        if call.layout != PLAIN.layout or call.other_call == "between":
            return False
        if call.no_mask and MASK in inputs and not inputs[MASK].optional:
            return False
        if IDS not in inputs:
            return not scenario.needs_ids
        if scenario.other_hidden_states or fixture.tokens is None:
            return False
        if TYPES not in inputs and _has_token_types(fixture):
            return False
        ids_show_mask = np.array_equal(
            fixture.tokens.input_ids != fixture.config.pad_token_id, fixture.mask == 1
        )
        return (ids_show_mask or MASK in inputs) and (POSITIONS in inputs or not call.given_positions)

    def run(self, run: Run) -> np.ndarray:
        fixture, results = run.fixture, self._results(run)
        if not (names := outputs.hidden_names(results, fixture)):
            raise outputs.no_hidden_states(results, fixture)
        last = Key(run.depth - 1, FORWARD, "encoder.output")
        run.put(last, rows := outputs.real_rows(results[names[-1]], fixture))
        hidden = results[names[-1]]
        self._pooler = self._pooler or self._pooler_among(results, hidden, fixture)
        if self._pooler and (starts := fixture.mask[:, 0] == 1).any():
            pooled = results[self._pooler].reshape(len(starts), -1)
            run.put(Key(run.depth, FORWARD, "pooler.output"), pooled[starts])
        if run.scenario.observed:
            self._record_inside(run, results)
        if not fixture.architecture.final_norm:
            run.stand_in(last, last._replace(name="output"))
        vector = self._pooler or next(iter(outputs.vector_names(results, fixture)), None)
        others = {
            POOLED if name == vector else OTHER_OUTPUT + re.sub(r"[^\w.]", "_", name): array
            for name, array in results.items()
            if name != names[-1]
        }
        record_outputs(run, others, hidden, bool(self._pooler))
        return rows

    def record_weights(self, chain: Run) -> None:
        self._not_checked.append(
            "small errors in a norm's eps, since its weights cannot be scaled for the probe"
        )

    def describe(self, header: Header) -> None:
        arguments = self._arguments
        self._program.describe(header)
        header.not_checked += self._not_checked
        if IDS in arguments.inputs:
            header.embedded = {
                "token_type": TOKEN_TYPES in self._fixture.outer_weights,
                "token_type_ids": TYPES in arguments.inputs,
                "pooler": bool(self._pooler),
            }
        if len(arguments.guessed) > 1:
            guesses = ", ".join(f"{arguments.inputs[role].name!r} as {role}" for role in arguments.guessed)
            header.not_checked.append(f"the order of its inputs; it was given {guesses}")
        if any(arguments.fixed_shape):
            shape = " x ".join(str(size or "any") for size in arguments.fixed_shape)
            header.not_checked.append(f"any batch but {shape} tokens, the shape that its export fixed")

    def _call(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """The outputs. Of several with the hidden states' shape, the last is the encoder's."""
        return self._program.run(arrays)

    def _results(self, run: Run) -> dict[str, np.ndarray]:
        fixture, arguments = run.fixture, self._arguments
        # Only a scenario that is about shapes is left to be refused by a model whose shape is fixed.
        pieces = list(outputs.pieces(fixture, *arguments.fixed_shape))
        if pieces and run.scenario.name not in names_in("shapes"):
            results = [self._call(arguments.arrays(piece, run.job)) for piece in pieces]
            return outputs.joined(results, pieces[0].mask.shape, fixture.mask.shape)
        arrays = arguments.arrays(fixture, run.job)
        if fixture.call.watched:
            run.watched += [(name, partial(_differs, array, array.copy())) for name, array in arrays.items()]
        return self._call(arrays)

    def _pooler_among(self, results: Arrays, hidden: np.ndarray, fixture: Fixture) -> str | None:
        """The output that is known to be the pooler's, or that is close to it."""
        if "pooler.weight" not in (weights := fixture.outer_weights):
            return None
        first = (
            hidden[:, 0] if hidden.ndim == 3 else hidden[fixture.lengths.cumsum() - fixture.lengths.clip(1)]
        )
        expected = np.tanh(first.astype(np.float32) @ weights["pooler.weight"].T + weights["pooler.bias"])
        for name in outputs.vector_names(results, fixture):
            if (
                self._is_pooler(name)
                or relative_error(results[name].reshape(expected.shape), expected) < _RELATED
            ):
                return name
        return None

    def _is_pooler(self, output: str) -> bool:
        return "pooler" in output

    def _record_inside(self, run: Run, results: Arrays) -> None:
        names = outputs.layer_edges(results, run.fixture)
        for layer, name in enumerate(names[:-1], start=run.depth - len(names)):
            key = Key(layer, FORWARD, "output") if layer >= 0 else EMBEDDED
            run.put(key, outputs.real_rows(results[name], run.fixture))

    @cached_property
    def _arguments(self) -> Arguments:
        has_ids = bool(self._fixture.tokens and self._fixture.outer_weights)
        ways = possible_arguments(self._program.inputs, has_ids)
        chosen = ways[0] if len(ways) == 1 and not ways[0].doubtful else self._likeliest(ways)
        if IDS in chosen.inputs and not has_ids:
            raise InputError(
                "It starts at token ids and keeps its own weights. Give those with --checkpoint, "
                "or with a --fixture that has embeddings."
            )
        if IDS in chosen.inputs and TYPES not in chosen.inputs and _has_token_types(self._fixture):
            raise InputError(NO_TOKEN_TYPES)
        return chosen

    def _likeliest(self, ways: list[Arguments]) -> Arguments:
        """The first that gives hidden states. Without a graph's landmarks, nothing more can be asked."""

        def works(way: Arguments) -> bool:
            return bool(outputs.hidden_names(self._call(way.arrays(self._fixture, self._job)), self._fixture))

        chosen = next((way for way in ways if attempted(partial(works, way), False)), ways[0])
        if chosen.doubtful:
            raise unfillable(chosen.inputs[TYPES])
        return chosen


def attempted(trial: Callable[[], Result], failed: Result) -> Result:
    """A model that is given its inputs in the wrong order may raise anything."""
    try:
        return trial()
    except Exception:
        return failed


def _has_token_types(fixture: Fixture) -> bool:
    """Whether any but the first has a part in its hidden states."""
    return bool(
        TOKEN_TYPES in fixture.outer_weights and fixture.tokens and fixture.tokens.token_type_ids.any()
    )


def _differs(array: np.ndarray, before: np.ndarray) -> bool:
    return array.tobytes() != before.tobytes()
