"""Running operations on buffers alone, and differentiating them, inside one node of a framework."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import (
    Bridge,
    Buffers,
    Call,
    Operation,
    Wanted,
    as_rows,
    gradient_for,
)
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import RowSource
from bert_parity.kernels.core.views import as_matrix, narrow


class _Step(NamedTuple):
    operation: Operation
    inputs: Buffers
    outputs: Buffers
    key: Any


@dataclass(frozen=True)
class _Join(Operation):
    """Concatenates each group of inputs, in one launch. Its gradients are views: only for a tape."""

    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        vars(self).update(results=len(self.counts), differentiable=len(self.counts))

    def _groups(self, inputs: Buffers) -> list[list[Buffer]]:
        remaining = iter(inputs)
        return [list(itertools.islice(remaining, count)) for count in self.counts]

    def _places(self, inputs: Buffers, wholes: Buffers) -> list[Buffer]:
        return [
            narrow(whole, 0, end - part.shape[0], part.shape[0])
            for group, whole in zip(self._groups(inputs), wholes, strict=True)
            for part, end in zip(group, itertools.accumulate(part.shape[0] for part in group), strict=True)
        ]

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        wholes = []
        for first, *rest in self._groups(inputs):
            dtype = first.dtype if all(part.dtype == first.dtype for part in rest) else "float32"
            wholes.append(
                call.ctx.empty((sum(part.shape[0] for part in (first, *rest)), *first.shape[1:]), dtype)
            )
        places = self._places(inputs, wholes)
        parts = [ops.convert(call.ctx, part, place.dtype) for part, place in zip(inputs, places, strict=True)]
        ops.copy_rows(call.ctx, [RowSource(as_matrix(part)) for part in parts], list(map(as_matrix, places)))
        return wholes

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        places = self._places(inputs, d_results)
        return [gradient_for(call.ctx, x, x.shape, dtype) for x, dtype in zip(places, wanted, strict=True)]


class Tape(Bridge):
    """A bridge whose tensors are buffers, with just enough autograd to differentiate what ran on it."""

    def __init__(self, call: Call, leaves: Sequence[Buffer] = ()) -> None:
        self._call = call
        self._tracked = set(leaves)
        self._steps: list[_Step] = []

    def apply(self, operation: Operation, inputs: Sequence[Any], key: Any = None) -> Sequence[Buffer]:
        save = operation.differentiable > 0 and not self._tracked.isdisjoint(inputs)
        outputs = operation.forward(self._call._replace(key=key, save=save), inputs)
        if save:
            self._tracked.update(outputs[: operation.differentiable])
            self._steps.append(_Step(operation, inputs, outputs, key))
        return outputs[: operation.results]

    def join(self, groups: Sequence[Sequence[Buffer]]) -> Sequence[Buffer]:
        parts = [part for group in groups for part in group]
        return self.apply(_Join(tuple(map(len, groups))), parts) if parts else []

    def dtype(self, tensor: Buffer) -> str:
        return tensor.dtype

    def read(self, tensor: Buffer) -> np.ndarray:
        return self._call.ctx.download(tensor)

    def gradients(self, results: Buffers, d_results: Buffers) -> dict[Buffer, Buffer]:
        """The leaves' gradients. A result whose own gradient is None is left out."""
        found: dict[Buffer, Buffer] = {}
        self._accumulate(found, results, d_results)
        while self._steps:
            operation, inputs, outputs, key = self._steps.pop()
            d_outputs = [found.pop(output, None) for output in outputs[: operation.differentiable]]
            self._tracked.difference_update(outputs)
            if any(d_outputs):
                wanted = [tensor.dtype if tensor in self._tracked else None for tensor in inputs]
                saved = operation.outputs_to_save(outputs)
                d_inputs = operation.backward(self._call._replace(key=key), inputs, saved, d_outputs, wanted)
                self._accumulate(found, inputs, d_inputs)
        return found

    def _accumulate(self, found: dict[Buffer, Buffer], tensors: Buffers, gradients: Buffers) -> None:
        ctx = self._call.ctx
        for tensor, gradient in zip(tensors, gradients, strict=True):
            if gradient is None or tensor not in self._tracked:
                continue
            if tensor in found:
                first, second = (
                    as_rows(ctx, "a gradient", term, tensor.dtype) for term in (found[tensor], gradient)
                )
                gradient = ops.elementwise(ctx, first, residual=second).reshape(*tensor.shape)
            found[tensor] = gradient
