"""Paddle, and its built-in targets.

A build whose kernels do not fit the card can still allocate and copy. So nothing here that the fused
targets use asks Paddle to compute: no cast, no loss and no sum.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import functional

from bert_parity.encoders.paddle import BertEncoder
from bert_parity.encoders.paddle.health import kernel_problem, static_problem
from bert_parity.encoders.paddle.memory import current_place, paddle_array, to_numpy, to_tensor
from bert_parity.encoders.paddle.program import EncoderProgram
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.dropout_trial import block_rates
from bert_parity.parity.runners.framework import (
    Framework,
    MaskSeen,
    Module,
    Tensor,
    confirmed_mask,
    forward_owner,
    keeps_its_dtype,
)
from bert_parity.parity.runners.spec import CannotRun

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate=True),
    "relu": functional.relu,
    "swish": functional.silu,
}
_NUMPY_DTYPES = {
    paddle.float64: "float64",
    paddle.float32: "float32",
    paddle.float16: "float16",
    paddle.bfloat16: "bfloat16",
}


class Adapter(Framework):
    name = "paddle"
    module_type = paddle.nn.Layer
    stock_prefix = "paddle.nn."
    functional = functional

    def has_gpu(self) -> bool:
        return paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0

    def describe(self) -> tuple[str, str, bool]:
        if not self.on_gpu:
            return paddle.__version__, "cpu", False
        return paddle.__version__, paddle.device.cuda.get_device_name(), _tf32()

    @contextlib.contextmanager
    def prepared(self, seed: int) -> Iterator[None]:
        generator = paddle.base.core.default_cpu_generator()
        device, state = paddle.get_device(), generator.get_state()
        paddle.set_device("gpu" if self.on_gpu else "cpu")
        paddle.seed(seed % 2**31)
        tf32 = self.on_gpu and _tf32()  # Paddle's default.
        if tf32:
            _set_tf32(False)
        try:
            yield
        finally:
            if tf32:
                _set_tf32(True)
            generator.set_state(state)
            paddle.set_device(device)

    def require_own_kernels(self, dtype: str) -> None:
        if self.on_gpu and (problem := kernel_problem()):
            raise CannotRun(problem)
        ones = self.tensor(cast(np.ones((2, 2)), dtype))
        try:
            paddle.matmul(ones, ones)
        except (RuntimeError, NotImplementedError, ValueError, OSError) as error:
            raise CannotRun(
                f"Paddle has no {dtype} matmul on {'this GPU' if self.on_gpu else 'the CPU'}"
            ) from error

    def convert(self, model: Module, dtype: str) -> None:
        wanted = getattr(paddle, dtype)
        parameters = model.parameters()
        if any(item.place.is_gpu_place() != self.on_gpu for item in parameters):
            model.to(device=paddle.get_device())
        if any(item.dtype != wanted for item in parameters):
            # `Layer.to` would cast integer buffers too, such as position ids.
            buffers = (buffer for name, buffer in model.named_buffers() if not keeps_its_dtype(name, dtype))
            for tensor in (*parameters, *buffers):
                if tensor.dtype in _NUMPY_DTYPES:
                    converted = self.tensor(cast(self.array(tensor), dtype))
                    tensor.get_tensor()._share_data_with(converted.get_tensor())
            for layer in model.sublayers(include_self=True):
                layer._dtype = dtype

    def children(self, module: Module) -> dict[str, Module]:
        return dict(module._sub_layers)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def tensor(self, array: np.ndarray, differentiable: bool = False) -> Tensor:
        return to_tensor(array, stop_gradient=not differentiable)

    def array(self, tensor: Tensor) -> np.ndarray:
        return to_numpy(tensor)

    def permuted(self, tensor: Tensor, axes: list[int]) -> Tensor:
        return tensor.transpose(axes)

    def assign(self, parameter: Tensor, array: np.ndarray) -> None:
        dtype = _NUMPY_DTYPES.get(parameter.dtype) or self.array(parameter).dtype.name
        parameter.get_tensor().set(paddle_array(cast(array, dtype)), current_place())

    def is_differentiable(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def copied(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def buffers(self, module: Module) -> Iterator[tuple[str, Tensor, bool]]:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield name, buffer, name not in module._non_persistable_buffer_names_set

    def stores_transposed(self, module: Module) -> bool | None:
        if isinstance(module, paddle.nn.Linear):
            return True
        known = isinstance(module, paddle.nn.Embedding | paddle.nn.RNNCellBase) or self.is_recurrent(module)
        return False if known else None

    def is_recurrent(self, module: Module) -> bool:
        return isinstance(module, paddle.nn.SimpleRNN | paddle.nn.LSTM | paddle.nn.GRU)

    def table_rows(self, module: Module) -> int | None:
        return module.weight.shape[0] if isinstance(module, paddle.nn.Embedding) else None

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        paddle.autograd.backward(list(outputs), list(gradients))

    def gradient(self, parameter: Tensor) -> np.ndarray | None:
        if (gradient := parameter.grad) is None:
            return None
        if not gradient.is_selected_rows():
            return self.array(gradient)
        rows = self.array(gradient)
        dense = np.zeros(parameter.shape, rows.dtype)
        np.add.at(dense, gradient.rows(), rows)
        return dense

    def clear_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            parameter.clear_gradient(False)

    @contextlib.contextmanager
    def running(self, gradients: bool) -> Iterator[None]:
        with (
            paddle.set_grad_enabled(gradients),
            _programs_with_backward() if gradients else contextlib.nullcontext(),
        ):
            yield

    def is_compiled(self, module: Module) -> bool:
        return isinstance(inspect.getattr_static(module, "forward", None), StaticFunction)

    def dropout_disabled(self, spares_fused: bool = False) -> AbstractContextManager[Any]:
        dropout = functional.dropout

        def evaluating(
            x: Any, p: Any = 0.5, axis: Any = None, training: bool = True, *rest: Any, **named: Any
        ) -> Any:
            return dropout(x, p, axis, False, *rest, **named)

        return mock.patch.object(functional, "dropout", evaluating)

    def dropout_watched(self, seen: MaskSeen) -> AbstractContextManager[Any]:
        dropout = functional.dropout

        def watched(x: Any, *rest: Any, **named: Any) -> Any:
            if not paddle.in_dynamic_mode():
                return dropout(x, *rest, **named)
            state = paddle.get_rng_state()
            keep = self.array(dropout(paddle.ones_like(x), *rest, **named)) != 0
            paddle.set_rng_state(state)
            result = dropout(x, *rest, **named)
            if not keep.all():
                seen(confirmed_mask(keep, self.array(result) != 0))
            return result

        return mock.patch.object(functional, "dropout", watched)

    def stock_call(self, model: Module) -> tuple[str, Callable[[Tensor, Tensor], Any]] | None:
        stock = forward_owner(model) in (paddle.nn.TransformerEncoder, paddle.nn.TransformerEncoderLayer)
        return ("additive", model) if stock else None


@contextlib.contextmanager
def _programs_with_backward() -> Iterator[None]:
    """`to_static` gives parameters no gradients in evaluation mode. The mode that dropout reads stays off."""
    always = property(lambda _: True, lambda _, value: None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(StaticFunction, "_is_train_mode", lambda _: True, create=True))
        for name in ("partial_program", "pir_partial_program"):
            if module := sys.modules.get(f"paddle.jit.dy2static.{name}"):
                stack.enter_context(
                    mock.patch.object(module.PartialProgramLayer, "training", always, create=True)
                )
        yield


def _tf32() -> bool:
    return bool(paddle.base.core.get_cublas_switch())


def _set_tf32(allowed: bool) -> None:
    paddle.base.core.set_cublas_switch(allowed)


def fused_encoder(config: BertConfig, dtype: str, compute_dtype: str | None = None) -> Module:
    return BertEncoder(config, dtype=dtype, compute_dtype=compute_dtype)


def static_encoder(
    config: BertConfig, dtype: str, training: bool, dropout_key: int, compute_dtype: str | None = None
) -> Any:
    if problem := static_problem():
        raise CannotRun(problem)
    return EncoderProgram(
        config, dtype, training=training, dropout_key=dropout_key, compute_dtype=compute_dtype
    )


def stock_encoder(config: BertConfig, dtype: str) -> Module:
    layer = paddle.nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        config.hidden_dropout_prob,
        attn_dropout=config.attention_probs_dropout_prob,
        act_dropout=0.0,
    )
    encoder = paddle.nn.TransformerEncoder(layer, config.num_hidden_layers)
    # The constructor has no name for tanh GELU, and in Paddle 2 no argument for eps.
    for each in encoder.layers:
        each.norm1._epsilon = each.norm2._epsilon = config.layer_norm_eps
        each.dropout1.p, each.dropout2.p = block_rates(config)
        each.activation = _ACTIVATIONS[config.hidden_act]
    for index, owner in enumerate(architecture_of(config).owners):
        encoder.layers[index] = encoder.layers[owner]
    return encoder
