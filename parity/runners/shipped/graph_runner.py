"""The runner of a shipped file, which also shows what lies inside."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bert_parity.fixtures.core.errors import InputError, first_line
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.scenarios.batches import with_tokens
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.generate import two_segments
from bert_parity.parity.core.comparison import relative_error
from bert_parity.parity.core.landmarks import TOLERANCE, sample_rows
from bert_parity.parity.core.tensors import CHAIN, FORWARD, SEGMENTED, Key
from bert_parity.parity.core.trace import Header, Trace
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.shipped import files, inside, outputs, stored
from bert_parity.parity.runners.shipped.arguments import IDS, TYPES, Arguments, unfillable
from bert_parity.parity.runners.shipped.locate import Landmarks, Layout, Search
from bert_parity.parity.runners.shipped.program import Arrays, Graph, ancestors
from bert_parity.parity.runners.shipped.runner import EMBEDDED, ShippedRunner, attempted
from bert_parity.parity.runners.spec import Job, Target


def preload(target: Target) -> None:
    files.load(target.name)


@contextlib.contextmanager
def opened(target: Target, fixture: Fixture, config: BertConfig, job: Job) -> Iterator[Runner]:
    if job.landmarks is None:
        raise InputError("A shipped file can be a --target of check, sweep or record, and nothing else.")
    with contextlib.closing(Trace(job.landmarks)) as trace:
        rows = {key: sample_rows(trace.read(CHAIN, key)) for key in trace.keys(CHAIN)}
        landmarks = Landmarks(
            rows, float(rows.pop(TOLERANCE)[0]), partial(inside.layer_input, fixture, trace)
        )
        yield GraphRunner(files.load(target.name), fixture, job, landmarks)


class GraphRunner(ShippedRunner):
    """A quantised graph runs without its rounding, except under `rounding`."""

    takes_feeds = True

    def __init__(self, graph: Graph, fixture: Fixture, job: Job, landmarks: Landmarks) -> None:
        super().__init__(graph, fixture, job)
        self._shipped, self._landmarks, self.quantisation = graph, landmarks, graph.quantisation
        if graph.quantisation:
            parameters = inside.parameters_of(fixture)
            constants, self.rounded_weights = stored.before_rounding(graph.constants, graph.steps, parameters)
            graph = graph.without_rounding(constants)
        self._unrounded = self._graph = graph
        self._last = Key(fixture.config.num_hidden_layers - 1, FORWARD, "encoder.output")

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        self._graph = self._shipped
        try:
            yield
        finally:
            self._graph = self._unrounded

    def run(self, run: Run) -> np.ndarray:
        if run.feeds is None:
            return super().run(run)
        self._record_inside(run, {})
        return np.empty(0)

    def load(self, remember_initial: bool = False) -> None:
        """Refuse a file that cannot run the fixture's own batch, in its runtime's words."""
        arrays = self._own_arrays(self._arguments)
        try:
            results = self._shipped.run(arrays)
        except Exception as error:
            raise InputError(
                f"It cannot run a batch of {' x '.join(map(str, self._fixture.mask.shape))} tokens "
                f"({first_line(error)}). Its export may have baked in the example's size, "
                "or be of another model than the checkpoint."
            ) from error
        self._returns_hidden = bool(outputs.hidden_names(results, self._fixture))
        if not self._returns_hidden and self._inner_output is None:
            raise outputs.no_hidden_states(results, self._fixture)

    def record_weights(self, chain: Run) -> None:
        parameters = inside.parameters_of(self._fixture, bool(self._pooler))
        if IDS not in self._arguments.inputs:
            parameters = {key: array for key, array in parameters.items() if key.in_encoder}
        self._not_checked += inside.record_weights(self._graph, self._layout, chain, parameters)
        self._record_two_segments(chain)
        if not inside.record_probe(self._graph, self._layout, chain, self._own_arrays(self._arguments)):
            super().record_weights(chain)

    def describe(self, header: Header) -> None:
        super().describe(header)
        if not self._job.only_scenarios:
            header.modules = inside.names_in_graph(self._layout, self._fixture)

    def _call(self, arrays: Arrays) -> dict[str, np.ndarray]:
        results = self._in_running_order(self._graph.run(arrays))
        if self._returns_hidden or self._inner_output is None:
            return results
        return results | self._graph.tensors(arrays, [self._inner_output], {})

    def _in_running_order(self, results: Arrays) -> dict[str, np.ndarray]:
        order = {name: index for index, name in enumerate(self._shipped.reads)}
        return dict(sorted(results.items(), key=lambda item: order.get(self._shipped.outputs[item[0]], -1)))

    def _is_pooler(self, output: str) -> bool:
        """Whatever its name, an output is the pooler's if it is computed from that module's weights."""
        return super()._is_pooler(output) or output in self._after_pooler

    @cached_property
    def _after_pooler(self) -> set[str]:
        graph, weight = self._unrounded, self._fixture.outer_weights.get("pooler.weight")
        parts = (
            () if weight is None else stored.holding(graph.constants, weight, self._job.settings.precision)
        )
        holders = {part.constant for part in parts}
        return {name for name, tensor in graph.outputs.items() if holders & ancestors(graph.reads, [tensor])}

    def _record_inside(self, run: Run, results: Arrays) -> None:
        # A quantised step that is watched cannot be fused, and so would not run as it does for a user.
        layout = self._layout if self._graph is self._unrounded else replace(self._layout, inner={})
        arrays = self._arguments.arrays(run.fixture, run.job)
        embedded = inside.record_tensors(self._graph, layout, run, arrays)
        if embedded is not None and IDS in self._arguments.inputs and run.feeds is None:
            run.put(EMBEDDED, embedded)

    def _record_two_segments(self, chain: Run) -> None:
        """Text has one token type, which leaves the rest of that table unused."""
        fixture, tokens = self._fixture, self._fixture.tokens
        if (
            tokens
            and not tokens.token_type_ids.any()
            and TYPES in self._arguments.inputs
            and self._layout.edges
        ):
            typed = with_tokens(
                fixture, replace(tokens, token_type_ids=two_segments(fixture.config, fixture.mask))
            )
            edge = self._layout.edges[0]
            found = self._graph.tensors(self._arguments.arrays(typed, chain.job), [edge.tensor], {})
            chain.writer.write(SEGMENTED, EMBEDDED, edge.rows(found[edge.tensor]))

    def _likeliest(self, ways: list[Arguments]) -> Arguments:
        errors = [attempted(partial(self._error_with, way), math.inf) for way in ways]
        chosen = ways[errors.index(min(errors))]
        if chosen.doubtful and min(errors) > self._landmarks.tolerance:
            raise unfillable(chosen.inputs[TYPES])
        return chosen

    def _own_arrays(self, arguments: Arguments) -> Arrays:
        return arguments.arrays(self._fixture, self._job)

    def _error_with(self, arguments: Arguments) -> float:
        """Of the last hidden states on the fixture's batch, relative to the reference's."""
        results = self._in_running_order(self._unrounded.run(self._own_arrays(arguments)))
        if names := outputs.hidden_names(results, self._fixture):
            rows = outputs.real_rows(results[names[-1]], self._fixture)
            return relative_error(sample_rows(rows), self._landmarks.rows[self._last])
        match = self._search(arguments).nearest_cut(self._last)
        return match.error if match else math.inf

    def _search(self, arguments: Arguments) -> Search:
        arrays, graph = self._own_arrays(arguments), self._unrounded
        results = self._in_running_order(graph.run(arrays))
        end = (outputs.hidden_names(results, self._fixture) or list(results))[-1]
        return Search(graph, arrays, self._fixture.mask, self._landmarks, graph.outputs[end])

    @cached_property
    def _inner_output(self) -> str | None:
        """Where the last hidden states are, in a graph that returns only what a task head makes of them."""
        edges = self._layout.edges
        if len(edges) > self._last.layer + 1 and not self._fixture.architecture.final_norm:
            return edges[-1].tensor
        match = self._search(self._arguments).nearest_cut(self._last)
        return match and match.place.tensor

    @cached_property
    def _layout(self) -> Layout:
        is_wrong = self._error_with(self._arguments) > self._landmarks.tolerance
        return self._search(self._arguments).layout(is_wrong, bool(self._fixture.architecture.final_norm))
