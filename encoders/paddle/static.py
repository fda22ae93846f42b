"""Running an `Operation` in a static program, as a Python op whose backward pass runs forward again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core, framework, unique_name
from paddle.base.dygraph.tracer import Tracer
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from bert_parity.encoders.core.operation import Call, Layout, Operation, Wanted
from bert_parity.encoders.paddle import memory
from bert_parity.encoders.paddle.health import static_problem
from bert_parity.encoders.paddle.memory import DTYPES, dtype_name
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, NUMPY_DTYPES, Buffer

_KEY_BITS = 63

# Paddle 3 registers a Python op under its name for good, and does not own the functions.
_serial = itertools.count()
_registered: list[Any] = []


class Key(NamedTuple):
    flips: Any
    given: int | None


def coin_flips() -> Any:
    """Paddle's own dropout of some ones, on the host: 0 or 2 in training, and 1 in a program cloned for test.

    A Python op cannot see `is_test`, so this tells it whether to drop, and gives it a key on every run.
    """
    with paddle.static.device_guard(None if paddle.framework.use_pir_api() else "cpu"):
        flips = paddle.nn.functional.dropout(paddle.full([_KEY_BITS], 1.0, "float32"), 0.5)
    flips.stop_gradient = True
    return flips


def _read_key(flips: np.ndarray, given: int | None) -> int | None:
    if (flips == 1).all():
        return None
    if set(flips.tolist()) != {0, 2}:
        raise RuntimeError("Paddle's dropout op gave no random bits to make a dropout key from")
    return sum(1 << int(bit) for bit in np.flatnonzero(flips)) if given is None else given


class _Passes:
    """An operation's passes over the buffers of the tensors in the graph: its inputs, then the key's."""

    def __init__(self, operation: Operation, inputs: Sequence[Any], key: Key | None) -> None:
        self.operation, self.given = operation, key and key.given
        self.present = [tensor is not None for tensor in inputs]
        self.keyed = key is not None

    def _unpack(self, ctx: Context, buffers: Sequence[Buffer]) -> tuple[Call, list[Buffer | None]]:
        key = _read_key(ctx.download(buffers[-1]), self.given) if self.keyed else None
        remaining = iter(buffers)
        return Call(ctx, key), [next(remaining) if present else None for present in self.present]

    def forward(self, ctx: Context, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        return self.operation.forward(*self._unpack(ctx, buffers))

    def backward(self, ctx: Context, buffers: Sequence[Any], wanted: Wanted) -> list[Buffer | None]:
        """`buffers` goes on with the results' gradients. `wanted` has an entry for each graph tensor."""
        tensors, d_results = buffers[: len(wanted)], buffers[len(wanted) :][: self.operation.differentiable]
        call, inputs = self._unpack(ctx, tensors)
        dtypes = iter(wanted)
        spread = [next(dtypes) if present else None for present in self.present]
        found = self.operation.backward_from_inputs(call, inputs, d_results, spread)
        gradients = [*itertools.compress(found, self.present), *[None] * self.keyed]
        # Paddle asks for the gradient of a mask that the program computed, though nothing reads it.
        return [
            (gradient or ctx.upload(np.zeros(tensor.shape, NUMPY_DTYPES[dtype]))) if dtype else None
            for gradient, tensor, dtype in zip(gradients, tensors, wanted, strict=True)
        ]


def _layout(tensor: Any) -> Layout:
    """An unknown size is NaN, which stays unknown under arithmetic."""
    return Layout(tuple(size if size >= 0 else math.nan for size in tensor.shape), dtype_name(tensor.dtype))


def _dimensions(layout: Layout) -> list[int]:
    return [-1 if math.isnan(size) else int(size) for size in layout.shape]


def apply(operation: Operation, inputs: Sequence[Any], key: Key | None) -> Sequence[Any]:
    passes = _Passes(operation, inputs, key)
    tensors = [tensor for tensor in inputs if tensor is not None] + ([key.flips] if key else [])
    layouts = operation.layouts(
        [None if tensor is None else _layout(tensor) for tensor in inputs], save=False
    )
    append = _append_pylayer if paddle.framework.use_pir_api() else _append_py_func
    results = append(passes, tensors, layouts)
    for result in results[operation.differentiable :]:
        result.stop_gradient = True
    return results


def _float_dtype(tensor: Any) -> str | None:
    return name if (name := dtype_name(tensor.dtype)) in FLOAT_DTYPES else None


# Paddle 3


def _python_op(
    run: Callable[[Context, list[Buffer]], Any], tensors: Sequence[Any], layouts: Sequence[Layout]
) -> Any:
    if problem := static_problem():
        raise RuntimeError(problem)

    def infer(*given: Any) -> tuple[Any, ...]:
        return tuple(
            paddle.static.MetaTensor(shape=_dimensions(out), dtype=DTYPES[out.dtype]) for out in layouts
        )

    def compute(*given: Any) -> tuple[Any, ...]:
        # Not `dygraph.guard`, which also swaps the default programs: ops run on several threads at once.
        with framework._dygraph_guard(Tracer()):
            buffers = memory.buffers_of(given)
            outputs = run(memory.context_on(buffers[0].device), buffers)
            return tuple(memory.tensor_of(output) for output in outputs if output is not None)

    _registered.append((infer, compute))
    # What `paddle.static.register_op` calls. That decorator needs a named argument for every tensor.
    return paddle._C_ops._run_python_op(  # type: ignore[attr-defined]
        *tensors,
        name=f"bert_parity_{next(_serial)}",
        input_names=[f"in{index}" for index in range(len(tensors))],
        output_names=[f"out{index}" for index in range(len(layouts))],
        attrs={"infer_meta_fn_ptr": infer, "fn_ptr": compute},
        inplace_map={},
    )


def _append_pylayer(passes: _Passes, tensors: list[Any], layouts: Sequence[Layout]) -> list[Any]:
    wanted = [None if tensor.stop_gradient else _float_dtype(tensor) for tensor in tensors]
    if not (passes.operation.differentiable and any(wanted)):
        return list(_python_op(passes.forward, tensors, layouts))
    d_layouts = [_layout(tensor) for tensor in itertools.compress(tensors, wanted)]
    # `to_static` splits the program in two, so backward must be handed its tensors. The executor of a whole
    # program crashes on that hand-over, but lets backward use them where they are.
    handed = StaticPyLayerContext() if paddle.base.dygraph.base.in_to_static_mode() else None

    def forward(*given: Any) -> list[Any]:
        if handed:
            handed.save_for_backward(*given)
        return list(_python_op(passes.forward, given, layouts))

    def backward(*d_results: Any) -> list[Any]:
        given = [
            *(handed.saved_tensor() if handed else tensors),
            *d_results[: passes.operation.differentiable],
            *([] if handed else results[:1]),  # not read, but it makes backward wait for forward
        ]
        found = iter(_python_op(lambda ctx, buffers: passes.backward(ctx, buffers, wanted), given, d_layouts))
        return [next(found) if dtype else None for dtype in wanted]

    results = list(paddle.utils.flatten(paddle.static.nn.static_pylayer(forward, tensors, backward)))
    return results


# Paddle 2.6


def _lod_context(device: int | None) -> Context:
    """A context whose buffers are the tensors that `py_func` returns."""
    place = memory.place_of(device)

    def allocate(shape: tuple[int, ...], dtype: str) -> Buffer:
        tensor = core.LoDTensor()
        tensor._set_dims([max(math.prod(shape), 1)])
        tensor._mutable_data(place, DTYPES[dtype])
        return Buffer(tensor._ptr(), shape, dtype, tensor, device)

    return Context(allocate, device, memory.stream_on(device))


def _lod_buffer(ctx: Context, tensor: Any) -> Buffer:
    """`py_func` copies its inputs to the host."""
    buffer = Buffer(tensor._ptr(), tuple(tensor.shape()), dtype_name(tensor._dtype()), tensor)
    return buffer if ctx.device is None else ctx.upload(buffer.array())


def _py_func(
    run: Callable[[Context, list[Any]], Sequence[Buffer | None]], unread: int = -1
) -> Callable[..., Any]:
    device = memory.current_device()

    def compute(*given: Any) -> list[Any]:
        ctx = _lod_context(device)
        tensors = (tensor for index, tensor in enumerate(given) if index != unread)
        outputs = run(ctx, [None if tensor is None else _lod_buffer(ctx, tensor) for tensor in tensors])
        if device is not None:  # the executor takes a Python op to be finished when it returns
            ctx.download(ctx.empty((1,), "int32"))
        for output in filter(None, outputs):
            output.owner._set_dims(list(output.shape))
        return [output and output.owner for output in outputs]

    return compute


def _append_py_func(passes: _Passes, tensors: list[Any], layouts: Sequence[Layout]) -> list[Any]:
    block = paddle.static.default_main_program().current_block()
    results = [
        block.create_var(
            name=unique_name.generate("bert_parity"), shape=_dimensions(out), dtype=DTYPES[out.dtype]
        )
        for out in layouts
    ]
    # All of them, because a program may change `stop_gradient` until its backward ops are appended.
    wanted = [_float_dtype(tensor) for tensor in tensors]
    # Backward is also given the first result, only so that it waits for forward.
    backward = _py_func(lambda ctx, buffers: passes.backward(ctx, buffers, wanted), unread=len(tensors))
    differentiable = passes.operation.differentiable > 0
    paddle.static.py_func(
        _py_func(passes.forward), tensors, results, backward if differentiable else None, results[1:]
    )
    return results


def append_filler(block: Any, variable: Any, make: Callable[[], np.ndarray]) -> None:
    """Have a Paddle 2.6 startup program fill a parameter with an array, by no kernel of Paddle's."""
    with paddle.static.program_guard(block.program):
        paddle.static.py_func(_py_func(lambda ctx, _: [ctx.upload(make())]), None, variable)
