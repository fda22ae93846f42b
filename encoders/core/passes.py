"""An operation's two passes over a framework's tensors, without autograd."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

from bert_parity.encoders.core.operation import Buffers, Call, Operation, Parts, Tensor, Wanted
from bert_parity.encoders.core.parameters import ParameterGroup
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer


class Memory(Protocol):
    """A framework's `memory` module."""

    def buffers_of(self, tensors: Iterable[Tensor], /) -> list[Any]: ...
    def group_of(self, tensors: Sequence[Tensor], /) -> ParameterGroup | None: ...
    def tensor_of(self, buffer: Buffer, /) -> Tensor: ...
    def tensors_in(self, found: Parts, /) -> list[Tensor]: ...
    def context_on(self, device: int | None, /) -> Context: ...


def _wanted_gradients(gradients: Buffers, wanted: Wanted) -> list[Buffer | None]:
    """What `backward` returned, with None for all that is not wanted."""
    for gradient, dtype in zip(gradients, wanted, strict=True):
        if dtype and gradient is None:
            raise ValueError("a mask requires a gradient, which the fused kernels do not compute; detach it")
    return [gradient if dtype else None for gradient, dtype in zip(gradients, wanted, strict=True)]


def _call(memory: Memory, device: int | None, key: Any, save: bool = False) -> Call:
    if not (key is None or isinstance(key, int)):
        (key,) = memory.buffers_of([key])
    return Call(memory.context_on(device), key, save)


def _read(memory: Memory, operation: Operation, inputs: Sequence[Tensor]) -> list[Any]:
    if unread := operation.unread_inputs:
        inputs = *inputs[: unread.start], *[None] * len(unread), *inputs[unread.stop :]
    return memory.buffers_of(inputs[: operation.parameters_from])


def placement_of(memory: Memory, tensors: Sequence[Tensor]) -> Hashable:
    """Changes when any of the tensors moves, or changes its shape or dtype. It is cheap on a device."""
    return memory.group_of(tensors) or tuple(
        (x.pointer, x.shape, x.dtype, x.device, x.strides) for x in memory.buffers_of(tensors)
    )


def run_forward(
    memory: Memory, operation: Operation, inputs: Sequence[Tensor], key: Any, save: bool
) -> list[Tensor]:
    buffers = _read(memory, operation, inputs)
    return list(
        map(memory.tensor_of, operation.forward(_call(memory, buffers[0].device, key, save), buffers))
    )


def run_backward(
    memory: Memory,
    operation: Operation,
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    d_results: Sequence[Tensor],
    key: Any,
    wanted: Wanted,
) -> list[Tensor]:
    """Each input's gradient, or None."""
    d_buffers, first = memory.buffers_of(d_results[: operation.differentiable]), operation.parameters_from
    if not any(d_buffers):
        return [None] * len(wanted)
    call = _call(memory, next(filter(None, d_buffers)).device, key)
    given = _read(memory, operation, inputs) + ([] if first is None else [memory.group_of(inputs[first:])])
    found = operation.backward(call, given, memory.buffers_of(saved), d_buffers, wanted)
    gradients = _wanted_gradients(found, wanted) if first is None else found[:-1]
    tensors = [None if gradient is None else memory.tensor_of(gradient) for gradient in gradients]
    return tensors if first is None else tensors + memory.tensors_in(found[-1])
