"""LAMB's state and step over a framework's tensors, none of which that framework computes with."""

from __future__ import annotations

import math
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import Buffers, Tensor
from bert_parity.encoders.core.passes import Memory, placement_of
from bert_parity.encoders.pretraining.copies import KeptCopies, copy_of
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.weights import GradientRule, LambCounters, LambSettings, LambTensor, WeightCopy
from bert_parity.kernels.replay import repeat

MOMENTS = "exp_avg", "exp_avg_sq"
COUNTERS = "steps", "loss_scale", "steps_since_overflow"
"""The whole optimiser has one of each, in the state of its first parameter."""

State = MutableMapping[str, Tensor]


class Entry(NamedTuple):
    """A parameter that has a gradient."""

    parameter: Tensor
    gradient: Tensor
    state: State
    settings: LambSettings


def checked_settings(rate: Any, betas: Sequence[Any], eps: Any, weight_decay: Any) -> LambSettings:
    for name, value in (("the learning rate", rate), ("epsilon", eps), ("the weight decay", weight_decay)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value}; give 0 or more")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"the betas are {betas}; give two, each at least 0 and less than 1")
    return LambSettings(*map(float, (rate, 1 - betas[0], 1 - betas[1], eps, weight_decay)))


class _Written(NamedTuple):
    """The buffers that a step writes to. They are found once, and then keep their script of launches."""

    placement: Hashable
    identity: object
    weights: list[WeightCopy]
    means: Buffers
    variances: Buffers
    counters: LambCounters


class Stepper:
    """What both frameworks' `Lamb` keep on the host."""

    def __init__(self, max_grad_norm: float | None, loss_scale: float | None) -> None:
        for name, value in (("max_grad_norm", max_grad_norm), ("loss_scale", loss_scale)):
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value}; give more than 0, or None to turn it off")
        self.max_grad_norm, self.loss_scale = max_grad_norm, loss_scale
        self.passes = 0
        """Calls of the optimiser's `backward` that the gradients hold."""
        self._written: _Written | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_written": None}

    def counters(self, memory: Memory, first: Tensor, state: State) -> list[Tensor]:
        """`state` is that of the `first` parameter."""
        for name, value in zip(COUNTERS, (0, self.loss_scale or 1, 0), strict=True):
            if name not in state:
                state[name] = _scalar(memory, first, value)
        return [state[name] for name in COUNTERS]

    def seed(self, memory: Memory, first: Tensor, state: State) -> Tensor:
        """The gradient of the loss, for one more backward pass."""
        self.passes += 1
        return self.counters(memory, first, state)[1] if self.loss_scale else _scalar(memory, first, 1)

    def _find(
        self, ctx: Context, memory: Memory, entries: Sequence[Entry], counters: Sequence[Tensor]
    ) -> _Written:
        for parameter, _, state, _ in entries:
            if MOMENTS[0] not in state:
                state.update(
                    {x: memory.tensor_of(ctx.zeros(tuple(parameter.shape), "float32")) for x in MOMENTS}
                )
        masters = [entry.parameter for entry in entries]
        moments = [[entry.state[name] for entry in entries] for name in MOMENTS]
        placement = KeptCopies.made, placement_of(memory, [*masters, *moments[0], *moments[1], *counters])
        if self._written is None or self._written.placement != placement:
            weights, (means, variances) = (
                map(copy_of, memory.buffers_of(masters)),
                map(memory.buffers_of, moments),
            )
            counting = LambCounters(*memory.buffers_of(counters))
            self._written = _Written(placement, object(), list(weights), means, variances, counting)
        return self._written

    def step(self, memory: Memory, entries: Sequence[Entry], counters: Sequence[Tensor]) -> Tensor:
        """Returns the gradients' norm."""
        ctx = memory.context_on(memory.buffers_of(counters)[0].device)
        written, scaled = self._find(ctx, memory, entries, counters), bool(self.passes and self.loss_scale)
        rule = GradientRule(self.max_grad_norm or math.inf, max(self.passes, 1), scaled)

        def run(ctx: Context, inputs: Buffers, _: object) -> Buffers:
            gradients = [ops.convert(ctx, x, x.dtype) if x.strides else x for x in inputs[1:]]
            tensors = list(map(LambTensor, written.weights, gradients, written.means, written.variances))
            return [ops.lamb_step(ctx, tensors, inputs[0], written.counters, rule)]

        settings = ctx.upload(np.array([entry.settings for entry in entries], np.float32))
        inputs = settings, *memory.buffers_of([entry.gradient for entry in entries])
        norm: Any = repeat(ctx, run, (written.identity, rule), inputs)[0]
        return memory.tensor_of(norm)


def _scalar(memory: Memory, beside: Tensor, value: float) -> Tensor:
    ctx = memory.context_on(memory.buffers_of([beside])[0].device)
    return memory.tensor_of(ctx.upload(np.array(value, np.float32)))
