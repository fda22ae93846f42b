"""MLPerf's LAMB as a PyTorch optimiser."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from bert_parity.encoders.pretraining.lamb import Entry, Stepper, checked_settings
from bert_parity.encoders.pytorch import memory
from bert_parity.kernels.core.weights import LambSettings


def _settings(group: dict[str, Any]) -> LambSettings:
    return checked_settings(group["lr"], group["betas"], group["eps"], group["weight_decay"])


class Lamb(torch.optim.Optimizer):
    """Fused LAMB over float32 parameters. A step whose gradients are not finite is skipped.

    A group without weight decay gets no trust ratio, as in MLPerf.

    Args:
        max_grad_norm: The step clips the gradients' joint norm to this. None turns that off.
        loss_scale: Turns dynamic loss scaling on, from this scale, for passes made by `backward`.

    Attributes:
        grad_norm: Of the last step, before clipping.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
        *,
        loss_scale: float | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._stepper = Stepper(max_grad_norm, loss_scale)
        self.grad_norm: torch.Tensor | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stepper": self._stepper, "grad_norm": self.grad_norm}

    @property
    def _first(self) -> torch.Tensor:
        return next(parameter for group in self.param_groups for parameter in group["params"])

    def backward(self, loss: torch.Tensor) -> None:
        """`loss.backward()` under the loss scale. The step takes the mean of all calls since `zero_grad`."""
        if all(parameter.grad is None for group in self.param_groups for parameter in group["params"]):
            self._stepper.passes = 0  # The model's own `zero_grad` was called.
        loss.backward(self._stepper.seed(memory, self._first, self.state[self._first]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stepper.passes = 0
        super().zero_grad(set_to_none)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        entries = []
        for group in self.param_groups:
            settings = _settings(group)
            entries += [
                Entry(x, x.grad, self.state[x], settings) for x in group["params"] if x.grad is not None
            ]
        if any(entry.gradient.is_sparse for entry in entries):
            raise TypeError("Lamb does not take sparse gradients")
        if entries:
            counters = self._stepper.counters(memory, self._first, self.state[self._first])
            self.grad_norm = self._stepper.step(memory, entries, counters)
            torch.autograd.graph.increment_version([entry.parameter for entry in entries])
        self._stepper.passes = 0
        return loss
