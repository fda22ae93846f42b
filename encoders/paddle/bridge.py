"""Running an `Operation` as one node of Paddle's autograd."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import paddle
from paddle.base import core, framework

from bert_parity.encoders.operation import Bridge, Call, Operation, Wanted, checked_key, wanted_gradients
from bert_parity.encoders.paddle import static
from bert_parity.encoders.paddle.memory import buffer_of, buffers_of, context_on, dtype_name, tensor_of
from bert_parity.kernels import ops

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def unconverted(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep `to_static` out of a function that serves both kinds of graph by itself.

    With `full_graph=True` it is called as it stands, and appends its ops. Otherwise it runs eagerly.
    """

    def untraced(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        tracer = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(tracer)

    functools.update_wrapper(untraced, function)
    untraced.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    delattr(untraced, "__wrapped__")  # `to_static` looks through this for a function to rewrite
    return paddle.jit.not_to_static(untraced)


def _forward(operation: Operation, inputs: Sequence[Any], key: int | None, save: bool) -> list[Any]:
    buffers = buffers_of(inputs)
    call = Call(context_on(buffers[0].device), key, save)
    return [tensor_of(output) for output in operation.forward(call, buffers)]


class FusedOperation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, details: tuple[Operation, int | None, Wanted], *inputs: Any) -> tuple[Any, ...]:
        operation, key, _ = ctx.details = details
        outputs = _forward(operation, inputs, key, save=True)
        results = tuple(outputs[: operation.results])
        if operation.saves_results:  # a result would own this context, and never be freed
            outputs[: operation.results] = [result.detach() for result in results]
        ctx.present = [tensor is not None for tensor in inputs]
        ctx.save_for_backward(*operation.inputs_to_save(inputs), *operation.outputs_to_save(outputs))
        if operation.differentiable < operation.results:
            ctx.mark_non_differentiable(*results[operation.differentiable :])
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        operation, key, wanted = ctx.details
        kept, count = buffers_of(ctx.saved_tensor()), len(wanted)
        d_buffers = buffers_of(d_results[: operation.differentiable])
        call = Call(context_on(d_buffers[0].device), key)
        gradients = wanted_gradients(
            operation.backward(call, kept[:count], kept[count:], d_buffers, wanted), wanted
        )
        return tuple(
            found and tensor_of(found) for found, given in zip(gradients, ctx.present, strict=True) if given
        )


class PaddleBridge(Bridge):
    def apply(self, operation: Operation, inputs: Sequence[Any], key: Any = None) -> Sequence[Any]:
        if not paddle.in_dynamic_mode():
            return static.apply(operation, inputs, key)
        if operation.differentiable and paddle.is_grad_enabled():
            wanted = [None if x is None or x.stop_gradient else dtype_name(x.dtype) for x in inputs]
            if any(wanted):
                return FusedOperation.apply((operation, key, wanted), *inputs)
        return _forward(operation, inputs, key, save=False)

    def dtype(self, tensor: Any) -> str:
        return dtype_name(tensor.dtype)

    def read(self, tensor: Any) -> np.ndarray | None:
        if not paddle.in_dynamic_mode():
            return None
        buffer = buffer_of(tensor)
        ctx = context_on(buffer.device)
        return ctx.download(buffer if buffer.strides is None else ops.convert(ctx, buffer, "float32"))

    def compute_dtype(self, tensor: Any) -> str:
        state = core._get_amp_attrs() if hasattr(core, "_get_amp_attrs") else framework._dygraph_tracer()
        if state is None or state._amp_level == core.AmpLevel.O0:
            return dtype_name(tensor.dtype)
        return state._amp_dtype

    def dropout_key(self, like: Any, given: Any = None) -> Any:
        given = None if given is None else checked_key(given)
        if not paddle.in_dynamic_mode():
            return static.Key(static.coin_flips(), given)
        return draw_seed() if given is None else given


def draw_seed() -> int:
    """The next number of the host generator, which follows `paddle.seed` and launches no kernel."""
    return core.default_cpu_generator().random() % 2**63


BRIDGE = PaddleBridge()
