"""MLPerf's LAMB as a Paddle optimiser. It needs none of Paddle's kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from bert_parity.encoders.paddle import health, memory
from bert_parity.encoders.paddle.backward import backward
from bert_parity.encoders.pretraining.lamb import MOMENTS, Entry, Stepper, checked_settings
from bert_parity.kernels.core.weights import LambSettings

_GROUP_KEYS = {"params", "learning_rate", "lamb_weight_decay", "weight_decay", "beta1", "beta2", "epsilon"}


class Lamb(paddle.optimizer.Optimizer):
    """Fused LAMB over float32 parameters, with the arguments of `paddle.optimizer.Lamb`.

    A step whose gradients are not finite is skipped. A parameter without weight decay gets no trust ratio, as
    in MLPerf. As everywhere in Paddle, a group's or a parameter's `learning_rate` is a factor.

    Args:
        grad_clip: A `ClipGradByGlobalNorm`, whose norm then stands for `max_grad_norm`.
        max_grad_norm: The step clips the gradients' joint norm to this. None turns that off.
        loss_scale: Turns dynamic loss scaling on, from this scale, for passes made by `backward`.

    Attributes:
        grad_norm: Of the last step, before clipping.
    """

    _learning_rate: Any

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Any = None,
        grad_clip: Any = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        *,
        max_grad_norm: float | None = 1.0,
        loss_scale: float | None = None,
    ) -> None:
        given = list(parameters or ())
        if not given or not paddle.in_dynamic_mode():
            raise ValueError("Lamb needs `parameters`, and the dynamic graph")
        self._groups = given if isinstance(given[0], dict) else [{"params": given}]
        self._groups = [group | {"params": list(group["params"])} for group in self._groups]
        if unknown := set().union(*self._groups) - _GROUP_KEYS:
            raise ValueError(f"a parameter group cannot set {', '.join(sorted(unknown))}")
        self._parameters = [parameter for group in self._groups for parameter in group["params"]]
        if len(set(map(id, self._parameters))) < len(self._parameters):
            raise ValueError("a parameter is given twice")
        super().__init__(learning_rate, self._parameters)
        if grad_clip is not None:
            if not isinstance(grad_clip, paddle.nn.ClipGradByGlobalNorm):
                raise TypeError("Lamb clips by the global norm only")
            max_grad_norm = grad_clip.clip_norm
        self._defaults = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "weight_decay": lamb_weight_decay,
        }
        self._is_excluded, self._stepper = exclude_from_weight_decay_fn, Stepper(max_grad_norm, loss_scale)
        self._states: list[dict[str, Any]] = [{} for _ in self._parameters]
        self.grad_norm: Any = None
        list(self._settings())

    def _settings(self) -> Iterator[LambSettings]:
        """Each parameter's."""
        rate = self.get_lr()
        for group in self._groups:
            own = self._defaults | group
            betas, decay = (own["beta1"], own["beta2"]), own.get("lamb_weight_decay", own["weight_decay"])
            for parameter in group["params"]:
                factor = group.get("learning_rate", 1) * parameter.optimize_attr["learning_rate"]
                excluded = self._is_excluded and self._is_excluded(parameter)
                yield checked_settings(rate * factor, betas, own["epsilon"], 0 if excluded else decay)

    def set_lr(self, value: float) -> None:
        if isinstance(self._learning_rate, paddle.optimizer.lr.LRScheduler):
            raise RuntimeError("the learning rate follows a scheduler, and cannot be set")
        self._learning_rate = float(value)

    def backward(self, loss: Any) -> None:  # type: ignore[override]
        """`loss.backward()` under the loss scale. The step takes the mean of all calls since `clear_grad`."""
        backward(loss, self._stepper.seed(memory, self._parameters[0], self._states[0]), self._parameters)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """By default the gradients are freed, since zeroing them is a kernel of Paddle's."""
        self._stepper.passes = 0
        for parameter in self._parameters:
            parameter.clear_gradient(set_to_zero and health.kernel_problem() is None)

    def step(self) -> None:
        entries = [
            Entry(parameter, gradient, state, settings)
            for parameter, state, settings in zip(
                self._parameters, self._states, self._settings(), strict=True
            )
            if not parameter.stop_gradient and (gradient := parameter.grad) is not None
        ]
        if any(entry.gradient.is_selected_rows() for entry in entries):
            raise TypeError("Lamb does not take sparse gradients")
        if entries:
            counters = self._stepper.counters(memory, self._parameters[0], self._states[0])
            self.grad_norm = self._stepper.step(memory, entries, counters)
        for entry in entries:
            entry.parameter._bump_inplace_version()
        self._stepper.passes = 0

    def minimize(self, loss: Any, *unused: Any, **ignored: Any) -> Any:
        """As in any dynamic graph, the backward pass has run already."""
        self.step()
        return None, None

    def state_dict(self) -> dict[str, Any]:
        """Parameters go by their number, as in PyTorch: Paddle's own names differ from model to model."""
        saved: dict[str, Any] = {"state": {at: dict(state) for at, state in enumerate(self._states) if state}}
        if isinstance(self._learning_rate, paddle.optimizer.lr.LRScheduler):
            saved["LR_Scheduler"] = self._learning_rate.state_dict()
        return saved

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states: list[dict[str, Any]] = [{} for _ in self._parameters]
        for at, state in state_dict["state"].items():
            arrays = {name: np.array(value, np.float32) for name, value in state.items()}
            shapes = {arrays[name].shape for name in MOMENTS if name in arrays}
            if at not in range(len(states)) or shapes - {tuple(self._parameters[at].shape)}:
                raise ValueError(f"the saved state of parameter {at} does not fit this optimiser's")
            states[at] = {name: paddle.to_tensor(array) for name, array in arrays.items()}
        self._states = states
        if "LR_Scheduler" in state_dict and isinstance(self._learning_rate, paddle.optimizer.lr.LRScheduler):
            self._learning_rate.set_state_dict(state_dict["LR_Scheduler"])
