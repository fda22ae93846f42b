"""A whole encoder call as one operation, for static graphs.

Paddle's Python ops pass their tensors through the host, so a graph of them should be as coarse as can be.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Layout,
    Operation,
    Wanted,
)
from bert_parity.encoders.layer import stack
from bert_parity.encoders.layer.tape import Tape
from bert_parity.encoders.model.body import Step, in_order
from bert_parity.encoders.model.plain import Outline, encoder_body
from bert_parity.kernels.core.buffer import Buffer


@dataclass(frozen=True)
class WholeEncoder(Operation):
    """(hidden states, mask or None, *the parameters of `PlainLayers`) -> the encoder's list."""

    outline: Outline
    request: stack.Request

    def __post_init__(self) -> None:
        outputs = self.request.outputs
        count = len(self.outline.specs) * (outputs != "last") + outputs.endswith("last")
        vars(self).update(results=count, differentiable=count)

    def _run(self, tape: Tape, inputs: Buffers, key: Any) -> list[Buffer]:
        hidden, mask, *weights = inputs
        body = encoder_body(self.outline, hidden.shape[-1], self.request, hidden.dtype)
        remaining = iter(in_order(weights, body.order))

        def run(step: Step, x: Buffer, batch: stack.Batch) -> Buffer:
            x = step.run(tape, x, batch.table, remaining, key, batch.score_mask, batch.origins)
            if body.final_norm and step is body.layers[-1]:
                return body.final_norm.run(tape, x, batch.table, remaining, key)
            return x

        layers = [functools.partial(run, step) for step in body.layers]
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
