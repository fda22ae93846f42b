"""Running an `Operation` as one node of Paddle's autograd."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import paddle
from paddle.base import core, framework

from bert_parity.encoders.core.operation import Bridge, Operation, Wanted, checked_key
from bert_parity.encoders.core.parameters import ParameterGroup
from bert_parity.encoders.core.passes import run_backward, run_forward
from bert_parity.encoders.paddle import memory, static
from bert_parity.encoders.paddle.memory import (
    buffer_of,
    context_on,
    dtype_name,
    group_of,
)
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


class _Node(NamedTuple):
    operation: Operation
    inputs: Sequence[Any]
    key: int | None
    wanted: Wanted


# Paddle refuses the gradient of a tensor argument that `paddle.grad` did not ask for, and does not say which
# those are. Paddle 3 accepts any gradients for a list argument, but Paddle 2 loses track of its items.
_AS_LIST = int(paddle.__version__.split(".")[0]) != 2


def _versions(tensors: Sequence[Any]) -> list[int]:
    return [tensor.inplace_version for tensor in tensors if tensor is not None]


class FusedOperation(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, node: _Node, *tensors: Any) -> tuple[Any, ...]:
        """`tensors` repeats the inputs that want a gradient, for Paddle to connect."""
        operation, inputs = node.operation, node.inputs
        outputs = run_forward(memory, operation, inputs, node.key, save=True)
        results = tuple(outputs[: operation.results])
        if operation.saves_results:  # a result would own this context, and never be freed
            outputs[: operation.results] = [result.detach() for result in results]
        kept = operation.to_save(inputs, outputs)
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(not operation.takes_absent_gradients)
        ctx.node, ctx.versions = (
            node._replace(inputs=()),
            _versions(kept),
        )
        if operation.differentiable < operation.results:
            ctx.mark_non_differentiable(*results[operation.differentiable :])
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        if paddle.is_grad_enabled():
            raise RuntimeError("the fused kernels have no second derivative; do not pass create_graph=True")
        (operation, _, key, wanted), tensors = ctx.node, ctx.saved_tensor()
        if _versions(tensors) != ctx.versions:
            raise RuntimeError("a tensor that a fused op needs for backward has been changed in place")
        count = len(wanted)
        found = run_backward(memory, operation, tensors[:count], tensors[count:], d_results, key, wanted)
        gradients = list(itertools.compress(found, wanted))
        return (gradients,) if _AS_LIST else tuple(gradients)


class PaddleBridge(Bridge):
    def apply(self, operation: Operation, inputs: Sequence[Any], key: Any = None) -> Sequence[Any]:
        if not paddle.in_dynamic_mode():
            return static.apply(operation, inputs, key)
        if operation.differentiable and paddle.is_grad_enabled():
            wanted = [None if x is None or x.stop_gradient else dtype_name(x.dtype) for x in inputs]
            if any(wanted):
                tensors = list(itertools.compress(inputs, wanted))
                node = _Node(operation, inputs, key, wanted)
                return (
                    FusedOperation.apply(node, tensors) if _AS_LIST else FusedOperation.apply(node, *tensors)
                )
        return run_forward(memory, operation, inputs, key, save=False)

    def parameter_group(self, tensors: Sequence[Any]) -> ParameterGroup | None:
        return group_of(tensors)

    def wanted(self, tensors: Sequence[Any]) -> tuple[bool, ...]:
        flags = tuple([not tensor.stop_gradient for tensor in tensors]) if paddle.is_grad_enabled() else ()
        return flags if any(flags) else ()

    def dtype(self, tensor: Any) -> str:
        return dtype_name(tensor.dtype)

    def can_wait(self, like: Any) -> bool:
        return paddle.in_dynamic_mode()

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
