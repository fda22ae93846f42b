"""A whole encoder call as one operation, for static graphs.

Paddle's Python ops pass their tensors through the host, so a graph of them should be as coarse as can be.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import Bridge, Buffers, Call, Layout, Operation, Wanted, as_rows
from bert_parity.encoders.layer import stack
from bert_parity.encoders.layer.steps import LayerSpec, LayerWeights
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer


class _Step(NamedTuple):
    operation: Operation
    inputs: Buffers
    outputs: Buffers
    key: Any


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


@dataclass(frozen=True)
class WholeEncoder(Operation):
    """(hidden states, mask or None, *every layer's weights) -> the encoder's list."""

    specs: tuple[LayerSpec, ...]
    training: tuple[bool, ...]
    request: stack.Request

    def __post_init__(self) -> None:
        outputs = self.request.outputs
        count = len(self.specs) * (outputs != "last") + outputs.endswith("last")
        vars(self).update(results=count, differentiable=count)

    def _run(self, tape: Tape, inputs: Buffers, key: Any) -> list[Buffer]:
        hidden, mask, *weights = inputs
        each = len(LayerWeights._fields)
        layers = [
            functools.partial(stack.apply_layer, tape, spec, weights[at * each : (at + 1) * each], training)
            for at, (spec, training) in enumerate(zip(self.specs, self.training, strict=True))
        ]
        return stack.encode(tape, layers, hidden, mask, self.request, key)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        return self._run(Tape(call), inputs, call.key)

    def backward_from_inputs(
        self, call: Call, inputs: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        leaves = [tensor for tensor, dtype in zip(inputs, wanted, strict=True) if dtype]
        tape = Tape(call._replace(repeated=True), leaves)
        found = tape.gradients(self._run(tape, inputs, call.key), d_results)
        return [found.get(tensor) for tensor in inputs]

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        hidden, mask = inputs[:2]
        final = hidden
        if self.request.convention == "packed":
            final = Layout((mask.shape[0], mask.shape[-1], hidden.shape[-1]), hidden.dtype)
        packed = Layout((float("nan"), hidden.shape[-1]), hidden.dtype)
        return [packed if "packed" in self.request.outputs else final] * (self.results - 1) + [final]
