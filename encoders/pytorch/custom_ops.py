"""Every `Operation` as a pair of registered custom ops, for torch.compile and torch.export.

The operation travels as a JSON string, so that compiled graphs can be cached and saved. Tensors travel as
flat lists, with a list of booleans that says which of the operation's optional inputs are present.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from bert_parity.encoders.core.operation import Layout, Operation
from bert_parity.encoders.core.passes import run_backward, run_forward
from bert_parity.encoders.pytorch import memory
from bert_parity.encoders.pytorch.memory import DTYPES, dtype_name


@torch.compiler.assume_constant_result
def _encode(kind: str, *fields: Any) -> str:
    return json.dumps([kind, *fields])


def describe(operation: Operation) -> str:
    names = type(operation).__match_args__  # type: ignore[attr-defined]
    return _encode(type(operation).__name__, *[_constant(getattr(operation, name)) for name in names])


def _constant(value: Any) -> Any:
    """The compiler may treat a number as a symbol. An operation's fields must be fixed."""
    if isinstance(value, int | float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    if isinstance(value, tuple):
        return tuple([_constant(item) for item in value])
    return value


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


@functools.cache
def _decode(description: str) -> Operation:
    kind, *fields = _with_tuples(json.loads(description))
    return Operation.kinds[kind](*fields)


def _present(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _spread(values: Iterable[Any], present: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if is_present else None for is_present in present]


@torch.library.custom_op("bert_parity::forward", mutates_args=())
def forward(
    inputs: list[torch.Tensor], key: torch.Tensor | None, operation: str, present: list[bool], save: bool
) -> list[torch.Tensor]:
    return run_forward(memory, _decode(operation), _spread(inputs, present), key, save)


@forward.register_fake
def _forward_layouts(
    inputs: list[torch.Tensor], key: torch.Tensor | None, operation: str, present: list[bool], save: bool
) -> list[torch.Tensor]:
    given = _spread((Layout(tuple(tensor.shape), dtype_name(tensor.dtype)) for tensor in inputs), present)
    layouts = _decode(operation).layouts(given, save)
    return [inputs[0].new_empty(shape, dtype=DTYPES[dtype]) for shape, dtype in layouts]


@torch.library.custom_op("bert_parity::backward", mutates_args=())
def backward(
    d_results: list[torch.Tensor],
    inputs: list[torch.Tensor],
    saved: list[torch.Tensor],
    key: torch.Tensor | None,
    operation: str,
    present: list[bool],
    wanted: str,
    sizes: list[int],
) -> list[torch.Tensor]:
    """`wanted` is JSON: for each input, null or its gradient's dtype and rank. `sizes` joins their shapes."""
    dtypes = [entry and entry[0] for entry in json.loads(wanted)]
    return _present(
        run_backward(memory, _decode(operation), _spread(inputs, present), saved, d_results, key, dtypes)
    )


@backward.register_fake
def _backward_layouts(d_results: list[torch.Tensor], *arguments: Any) -> list[torch.Tensor]:
    wanted, sizes = arguments[-2], iter(arguments[-1])
    return [
        d_results[0].new_empty([next(sizes) for _ in range(rank)], dtype=DTYPES[dtype])
        for dtype, rank in _present(json.loads(wanted))
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    tensors, key, ctx.description, ctx.present, save = inputs
    operation, given = _decode(ctx.description), _spread(tensors, ctx.present)
    ctx.mark_non_differentiable(*output[operation.differentiable :])
    ctx.set_materialize_grads(False)
    ctx.layouts = [
        Layout(tuple(tensor.shape), dtype_name(tensor.dtype))
        if tensor is not None and tensor.requires_grad
        else None
        for tensor in given
    ]
    # An exported program may be traced without gradients and then trained.
    ctx.saved_all = save
    kept = operation.inputs_to_save(given) if save else given
    ctx.save_for_backward(key, *kept, *(operation.outputs_to_save(output) if save else ()))


def _differentiate(ctx: Any, d_outputs: list[torch.Tensor]) -> tuple[Any, ...]:
    operation, count = _decode(ctx.description), len(ctx.present)
    key, *kept = ctx.saved_tensors
    inputs, saved = kept[:count], kept[count:]
    if not ctx.saved_all:
        with torch.no_grad():
            saved = operation.outputs_to_save(
                forward(_present(inputs), key, ctx.description, ctx.present, True)
            )
    found = backward(
        d_outputs[: operation.differentiable],
        _present(inputs),
        saved,
        key,
        ctx.description,
        [tensor is not None for tensor in inputs],
        json.dumps([layout and (layout.dtype, len(layout.shape)) for layout in ctx.layouts]),
        [size for layout in _present(ctx.layouts) for size in layout.shape],
    )
    gradients = _spread(found, [layout is not None for layout in ctx.layouts])
    return [gradient for gradient, given in zip(gradients, ctx.present, strict=True) if given], *[None] * 4


forward.register_autograd(_differentiate, setup_context=_save)


def apply(
    operation: Operation, inputs: Sequence[torch.Tensor | None], key: torch.Tensor | None, save: bool
) -> list[torch.Tensor]:
    present = [tensor is not None for tensor in inputs]
    return forward(_present(inputs), key, describe(operation), present, save)[: operation.results]
