"""The static encoder as a ready-made program over NumPy arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import framework

from bert_parity.encoders.paddle.encoder import BertEncoder
from bert_parity.encoders.paddle.memory import DTYPES, current_place, numpy_array, paddle_array

__all__ = ["EncoderProgram", "Outcome"]


class Outcome(NamedTuple):
    output: np.ndarray
    input_gradient: np.ndarray | None
    gradients: dict[str, np.ndarray]


class EncoderProgram:
    """Builds the encoder under `program_guard`, in a scope of its own, and runs it through an `Executor`.

    Batches may change shape from run to run. The process stays in whichever graph mode it was in.
    """

    def __init__(
        self,
        config: Any,
        dtype: str,
        *,
        training: bool = False,
        dropout_key: int | None = None,
        compute_dtype: str | None = None,
    ) -> None:
        self.dtype, self._compute_dtype = dtype, compute_dtype
        self._scope, self._place = paddle.static.Scope(), current_place()
        with framework._dygraph_guard(None):
            self.program, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(self.program, startup):
                self._build(config, training, dropout_key)
            self._executor = paddle.static.Executor(self._place)
            self._executor.run(startup, scope=self._scope)

    def _build(self, config: Any, training: bool, dropout_key: int | None) -> None:
        encoder = BertEncoder(config, dtype=self.dtype, compute_dtype=self._compute_dtype)
        for layer in encoder.sublayers(include_self=True):
            layer.training = training  # `eval()` would switch every layer of the process
        parameters = dict(encoder.named_parameters())
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self._variables = {name: parameter.name for name, parameter in parameters.items()}
        shape = [-1, -1, encoder._blueprint.config.hidden_size]
        hidden, d_output = (
            paddle.static.data(name, shape, DTYPES[self.dtype]) for name in ("hidden", "d_output")
        )
        hidden.stop_gradient = False
        output = encoder(hidden, paddle.static.data("mask", [-1, -1], "int32"), dropout_key=dropout_key)[-1]
        self._fetches = [
            output,
            *paddle.static.gradients([output], [hidden, *parameters.values()], [d_output]),
        ]

    def close(self) -> None:
        """Free the parameters and gradients, which Paddle's caches would keep after the program is gone."""
        self._executor.close()
        self._scope.drop_kids()
        # Paddle 2 cannot list a scope's variables.
        self._scope.erase(list(getattr(self._scope, "local_var_names", self._variables.values)()))

    def _tensor(self, name: str) -> Any:
        return self._scope.find_var(self._variables[name]).get_tensor()

    def set_parameter(self, name: str, array: np.ndarray) -> None:
        if array.shape != self.shapes[name]:
            raise ValueError(f"{name} has shape {list(self.shapes[name])}, not {list(array.shape)}")
        self._tensor(name).set(paddle_array(array, self.dtype), self._place)

    def get_parameter(self, name: str) -> np.ndarray:
        return numpy_array(np.array(self._tensor(name)))

    def run(self, hidden: np.ndarray, mask: np.ndarray, output_gradient: np.ndarray | None = None) -> Outcome:
        """The last layer's output and, given its gradient, those of the input and of every parameter."""
        feed = {"hidden": paddle_array(hidden, self.dtype), "mask": paddle_array(mask, "int32")}
        d_output = np.zeros_like(hidden) if output_gradient is None else output_gradient
        feed["d_output"] = paddle_array(d_output, self.dtype)
        with framework._dygraph_guard(None):
            fetched = self._executor.run(self.program, feed, self._fetches, scope=self._scope)
        output, d_hidden, *gradients = map(numpy_array, fetched)
        if output_gradient is None:
            return Outcome(output, None, {})
        return Outcome(output, d_hidden, dict(zip(self.shapes, gradients, strict=True)))
