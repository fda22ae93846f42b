"""What the targets are measured against, one layer at a time: the oracle, or the user's own model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.architecture import Architecture, parameters_of
from bert_parity.fixtures.model.precision import CHECKED
from bert_parity.parity.core.arrays import Array, download, release_memory, round_to, upload
from bert_parity.parity.core.comparison import Expected
from bert_parity.parity.core.probes import probe_fixture, with_embeddings
from bert_parity.parity.core.tensors import (
    BACKWARD,
    CHAIN,
    EMBEDDINGS,
    FORWARD,
    ISOLATED,
    UNSEEN,
    Key,
)
from bert_parity.parity.core.trace import PADDING, Tensors, layer_gradient, layer_input, sample_of
from bert_parity.parity.oracle.layer import Layer
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect_in_layer, expect_sum
from bert_parity.parity.verdict.outer import of_embeddings, of_pooler

Expectations = dict[Key, Expected]


class Reference(Protocol):
    def feeds(self) -> Iterator[tuple[Key, np.ndarray]]:
        """Each layer's input and its output's gradient, in the tested dtype."""

    def stack(self, case: str) -> Iterator[Expectations]:
        """The CHAIN or the PROBE run, a layer at a time."""

    def isolated(self, layer: int, traces: Mapping[str, Tensors]) -> Iterator[tuple[Expectations, list[str]]]:
        """One layer alone, with the names of the traces to which that applies."""

    def outer(self, trace: Tensors, case: str) -> Expectations:
        """The embeddings of a whole model and, once the CHAIN is done, its pooler."""


@dataclass(frozen=True)
class _Twins:
    """One tensor as the exact and as the honest computation have it."""

    exact: Array
    honest: Array

    @classmethod
    def of(cls, given: Array) -> "_Twins":
        return cls(given.astype(np.float64), given.astype(np.float32))


class _SharedGradients:
    """The gradients of parameters that several layers use, summed on the way down the stack."""

    def __init__(self, oracle: Oracle) -> None:
        self._architecture, self._precision = oracle.fixture.architecture, oracle.precision
        self._sums: dict[Key, tuple[Expected, Array]] = {}  # With the honest sum.

    def add(self, key: Key, expected: Expected, honest: Array) -> None:
        key = key._replace(layer=self._architecture.layer_holding(key.name, key.layer))
        if key in self._sums:
            earlier, total = self._sums[key]
            honest = round_to(total + honest, self._precision)
            expected = expect_sum([earlier, expected], honest, self._precision)
        self._sums[key] = expected, honest

    def complete_at(self, layer: int) -> Expectations:
        return {key: self._sums.pop(key)[0] for key in list(self._sums) if key.layer == layer}


class OracleReference:
    """With `sampled`, it expects of each parameter's gradient only what a scenario records."""

    def __init__(self, oracle: Oracle, forward_only: bool = False, sampled: bool = False) -> None:
        self._oracle, self._forward_only, self._sampled = oracle, forward_only, sampled
        self._output: _Twins | None = None

    def feeds(self) -> Iterator[tuple[Key, np.ndarray]]:
        oracle = self._oracle
        gradient = oracle.real_rows(oracle.fixture.output_gradient).astype(np.float64)
        for index, x in reversed(list(enumerate(self._inputs))):
            yield Key(index, FORWARD, "input"), oracle.precision.store(download(x.exact))
            if not self._forward_only:
                if oracle.fixture.architecture.final_norm and index == oracle.depth - 1:
                    layer = oracle.layer(index)
                    gradient = layer.final_norm_backward(layer.forward(x.exact)[1], gradient)
                yield Key(index, BACKWARD, "output"), oracle.precision.store(download(gradient))
                if index:
                    layer = oracle.layer(index, alone=True)
                    gradient = layer.backward(layer.forward(x.exact)[1], gradient)

    def stack(self, case: str) -> Iterator[Expectations]:
        if case == CHAIN:
            return self._chain()
        probe = replace(self._oracle, fixture=probe_fixture(self._oracle.fixture, self._oracle.precision))
        return OracleReference(probe, forward_only=True)._forward_chain()

    def isolated(self, layer: int, traces: Mapping[str, Tensors]) -> Iterator[tuple[Expectations, list[str]]]:
        groups: dict[tuple[bytes, ...], tuple[list[np.ndarray], list[str]]] = {}
        for name, trace in traces.items():
            if given := self._given(trace, layer):
                groups.setdefault(tuple(array.tobytes() for array in given), (given, []))[1].append(name)
        for given, names in groups.values():
            x, *gradient = (_Twins.of(upload(array, self._oracle.xp)) for array in given)
            expectations = self._evaluate(layer, x, gradient[0] if gradient else None, alone=True)[0]
            del expectations[Key(layer, FORWARD, "input")]
            expectations.pop(Key(layer, BACKWARD, "output"), None)
            # A broken layer may have passed on values that no correct one could hold.
            if _overflowing(expectations) is None:
                yield expectations, names

    def outer(self, trace: Tensors, case: str) -> Expectations:
        oracle = replace(self._oracle, fixture=with_embeddings(self._oracle.fixture), xp=np)
        recorded = any(key.direction == BACKWARD and not key.in_encoder for key in trace.keys(case))
        embedded, backward = trace.header.embedded, case == CHAIN and recorded and not self._forward_only
        expectations = of_embeddings(oracle, embedded, case, backward)
        if case == CHAIN and self._output and embedded.get("pooler") and oracle.fixture.mask[:, 0].any():
            output = download(self._output.exact), download(self._output.honest)
            expectations |= of_pooler(oracle, *output, backward)
        self._refuse_overflow(expectations)
        return expectations

    @cached_property
    def _inputs(self) -> list[_Twins]:
        """Only these are kept for the whole stack. Each layer is computed again on the way back."""
        oracle = self._oracle
        inputs = [_Twins.of(oracle.real_rows(oracle.fixture.hidden_states))]
        for index in range(oracle.depth - 1):
            layer, x = oracle.layer(index), inputs[-1]
            inputs.append(_Twins(layer.forward(x.exact)[0], oracle.honest(layer).forward(x.honest)[0]))
        return inputs

    def _forward_chain(self) -> Iterator[Expectations]:
        x = _Twins.of(self._oracle.real_rows(self._oracle.fixture.hidden_states))
        for index in range(self._oracle.depth):
            expectations, x, _ = self._evaluate(index, x, None)
            self._output = x
            yield self._as_chain(index, expectations)

    def _chain(self) -> Iterator[Expectations]:
        if self._forward_only:
            yield from self._forward_chain()
            return
        gradient: _Twins | None = _Twins.of(self._oracle.real_rows(self._oracle.fixture.output_gradient))
        shared = _SharedGradients(self._oracle)
        for index in reversed(range(self._oracle.depth)):
            expectations, output, gradient = self._evaluate(index, self._inputs[index], gradient, shared)
            expectations |= shared.complete_at(index)
            self._output = self._output or output
            yield self._as_chain(index, expectations)
            expectations.clear()

    def _refuse_overflow(self, expectations: Expectations) -> None:
        if key := _overflowing(expectations):
            raise InputError(
                f"{self._oracle.fixture.source}: even a correct computation overflows "
                f"{self._oracle.precision.name}, at {key}. Use a wider --dtype, "
                "or a fixture with smaller values."
            )

    def _as_chain(self, index: int, expectations: Expectations) -> Expectations:
        self._refuse_overflow(expectations)
        if index == self._oracle.depth - 1:
            last = Key(index, FORWARD, "output")
            expectations.setdefault(last._replace(name="encoder.output"), expectations[last])
        if index == 0 and not self._forward_only:
            expectations[Key(0, BACKWARD, "encoder.input")] = expectations[Key(0, BACKWARD, "input")]
        return expectations

    def _given(self, trace: Tensors, layer: int) -> list[np.ndarray]:
        """The input, and the gradient if there is one, on which a trace shows this layer."""
        case, fixture = isolated_case(trace), self._oracle.fixture
        x = layer_input(trace, case, layer)
        if x is None and layer == 0:
            x = self._oracle.precision.store(fixture.hidden_states[fixture.mask == 1])
        shape = (int(fixture.mask.sum()), fixture.config.hidden_size)
        given = []
        for array in (x, None if self._forward_only else layer_gradient(trace, case, layer)):
            if array is None or array.shape != shape or not np.isfinite(array).all():
                break
            given.append(array)
        return given

    def _evaluate(
        self,
        index: int,
        x: _Twins,
        dy: _Twins | None,
        shared: _SharedGradients | None = None,
        alone: bool = False,
    ) -> tuple[Expectations, _Twins, _Twins | None]:
        """This layer's share of a shared parameter's gradient goes to `shared`, and is not returned."""
        oracle, layer = self._oracle, self._oracle.layer(index, alone=alone)
        exact: dict[Key, Array] = {}
        expectations: Expectations = {}

        def recorded(key: Key, value: Array) -> Array:
            return sample_of(value) if self._sampled and key.is_parameter else value

        def keep(direction: str, name: str, value: Array) -> Array:
            if name not in UNSEEN:
                key = Key(index, direction, name)
                exact[key] = recorded(key, value)
            return value

        def measure(direction: str, name: str, value: Array) -> Array:
            if (key := Key(index, direction, name)) in exact:
                honest = recorded(key, value)
                expected = expect_in_layer(
                    key, exact, honest, oracle.precision, expectations, layer.architecture
                )
                if not layer.architecture.is_shared(name):
                    expectations[key] = expected
                elif shared:
                    shared.add(key, expected, honest)
            return value

        y, dx = _run(replace(layer, tap=keep), x.exact, dy and dy.exact)
        release_memory(oracle.xp)
        honest_y, honest_dx = _run(replace(oracle.honest(layer), tap=measure), x.honest, dy and dy.honest)
        release_memory(oracle.xp)
        return expectations, _Twins(y, honest_y), dy and _Twins(dx, honest_dx)


class ModelReference:
    """The user's reference model: in float64 it gives the values, and in the tested dtype the allowances."""

    def __init__(self, exact: Tensors, honest: Tensors, architecture: Architecture) -> None:
        self._architecture = architecture
        self._exact, self._honest, self._precision = exact, honest, CHECKED[honest.header.dtype]

    def feeds(self) -> Iterator[tuple[Key, np.ndarray]]:
        for key in self._exact.keys(CHAIN):
            if (key.direction, key.name) in ((FORWARD, "input"), (BACKWARD, "output")):
                yield key, self._precision.store(self._exact.read(CHAIN, key))

    def stack(self, case: str) -> Iterator[Expectations]:
        # The probe leaves the embeddings and the pooler as they are, so it shows nothing new of them.
        keys = [key for key in self._exact.keys(case) if case == CHAIN or key.in_encoder]
        for layer in sorted({key.layer for key in keys}):
            yield self._expectations(case, case, layer)

    def isolated(self, layer: int, traces: Mapping[str, Tensors]) -> Iterator[tuple[Expectations, list[str]]]:
        # The feeds are the float64 chain's values, rounded. The honest run was fed the same, so the
        # allowance takes in that rounding.
        fed = [name for name, trace in traces.items() if isolated_case(trace) == ISOLATED]
        # A layer alone has only a share of some gradients, and no final norm after it.
        whole = parameters_of(self._architecture.stack_roles)
        found = self._expectations(CHAIN, ISOLATED, layer).items()
        yield (
            {
                key: item
                for key, item in found
                if key.name not in whole and not self._architecture.is_shared(key.name)
            },
            fed,
        )

    def outer(self, trace: Tensors, case: str) -> Expectations:
        return {} if case == CHAIN else self._expectations(case, case, EMBEDDINGS)  # `stack` has the chain's.

    def _expectations(self, exact_case: str, honest_case: str, layer: int) -> Expectations:
        keys = self._exact.keys(exact_case) & self._honest.keys(honest_case)
        exact = {key: self._exact.read(exact_case, key) for key in keys if key.layer == layer}
        expectations: Expectations = {}
        architecture = self._architecture.at(layer)
        for key in sorted((key for key in exact if key.name != PADDING), key=lambda key: key.order):
            honest = upload(self._honest.read(honest_case, key), np)
            expectations[key] = expect_in_layer(
                key, exact, honest, self._precision, expectations, architecture
            )
        if first := _overflowing(expectations):
            raise InputError(
                f"The reference {self._honest.header.target} gives NaN or infinity, at {first}. "
                "Mend it, or use a wider --dtype."
            )
        return expectations


def isolated_case(trace: Tensors) -> str:
    """Where a layer could not be fed, it is judged on the input and gradient that the chain gave it."""
    return ISOLATED if trace.keys(ISOLATED) else CHAIN


def _run(layer: Layer, x: Array, dy: Array | None) -> tuple[Array, Array | None]:
    y, saved = layer.forward(x)
    return y, None if dy is None else layer.backward(saved, dy)


def _overflowing(expectations: Expectations) -> Key | None:
    keys = [key for key, expected in expectations.items() if not math.isfinite(expected.allowance.atol)]
    return min(keys, key=lambda key: key.order, default=None)
