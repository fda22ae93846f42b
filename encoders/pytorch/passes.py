"""An operation's two passes over PyTorch tensors, without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from bert_parity.encoders.core.operation import Call, Operation, Wanted, wanted_gradients
from bert_parity.encoders.pytorch.memory import buffer_of, buffers_of, context_on, tensor_of

Tensors = Sequence[torch.Tensor | None]


def _call(device: int | None, key: Any, save: bool = False) -> Call:
    return Call(context_on(device), buffer_of(key) if isinstance(key, torch.Tensor) else key, save)


def run_forward(operation: Operation, inputs: Tensors, key: Any, save: bool) -> list[torch.Tensor]:
    buffers = buffers_of(inputs)
    return [tensor_of(output) for output in operation.forward(_call(buffers[0].device, key, save), buffers)]


def run_backward(
    operation: Operation, inputs: Tensors, saved: Tensors, d_results: Tensors, key: Any, wanted: Wanted
) -> list[torch.Tensor | None]:
    d_buffers = buffers_of(d_results)
    call = _call(d_buffers[0].device, key)
    gradients = operation.backward(call, buffers_of(inputs), buffers_of(saved), d_buffers, wanted)
    return [None if found is None else tensor_of(found) for found in wanted_gradients(gradients, wanted)]
