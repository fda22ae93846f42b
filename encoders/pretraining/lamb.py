"""LAMB's state and step over a framework's tensors, none of which that framework computes with."""

from __future__ import annotations

import math
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bert_parity.encoders.core.operation import Tensor
from bert_parity.encoders.core.passes import Memory
from bert_parity.encoders.pretraining.copies import copy_of
from bert_parity.kernels import ops
from bert_parity.kernels.core.weights import GradientRule, LambCounters, LambSettings, LambTensor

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
    return LambSettings(*map(float, (rate, *betas, eps, weight_decay)))


class Stepper:
    """What both frameworks' `Lamb` keep on the host."""

    def __init__(self, max_grad_norm: float | None, loss_scale: float | None) -> None:
        for name, value in (("max_grad_norm", max_grad_norm), ("loss_scale", loss_scale)):
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value}; give more than 0, or None to turn it off")
        self.max_grad_norm, self.loss_scale = max_grad_norm, loss_scale
        self.passes = 0
        """Calls of the optimiser's `backward` that the gradients hold."""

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

    def step(self, memory: Memory, entries: Sequence[Entry], counters: Sequence[Tensor]) -> Tensor:
        """Returns the gradients' norm."""
        counting = LambCounters(*memory.buffers_of(counters))
        ctx, tensors = memory.context_on(counting.steps.device), []
        for parameter, gradient, state, settings in entries:
            master, gradient = memory.buffers_of((parameter, gradient))
            for name in MOMENTS:
                if name not in state:
                    state[name] = memory.tensor_of(ctx.zeros(master.shape, "float32"))
            mean, variance = memory.buffers_of([state[name] for name in MOMENTS])
            gradient = ops.convert(ctx, gradient, "float32") if gradient.strides else gradient
            tensors.append(LambTensor(copy_of(master), gradient, mean, variance, settings))
        scaled = bool(self.passes and self.loss_scale)
        rule = GradientRule(self.max_grad_norm or math.inf, max(self.passes, 1), scaled)
        return memory.tensor_of(ops.lamb_step(ctx, tensors, counting, rule))


def _scalar(memory: Memory, beside: Tensor, value: float) -> Tensor:
    ctx = memory.context_on(memory.buffers_of([beside])[0].device)
    return memory.tensor_of(ctx.upload(np.array(value, np.float32)))
