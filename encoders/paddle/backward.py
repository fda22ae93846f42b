"""A backward pass that is right even where Paddle's own kernels are dead (see `health`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from bert_parity.encoders.paddle import health, memory
from bert_parity.kernels import ops


def _sum(first: Any, second: Any) -> Any:
    a, b = (x.reshape(x.size // x.shape[-1], x.shape[-1]) for x in memory.buffers_of((first, second)))
    total = ops.elementwise(memory.context_on(a.device), a, residual=b)
    return memory.tensor_of(total.reshape(*first.shape))


def backward(loss: Any, seed: Any, parameters: Sequence[Any], retain_graph: bool = False) -> None:
    """Paddle adds a second gradient to a parameter's first with a kernel. If that is dead, ours does it."""
    earlier = []
    for parameter in parameters if health.kernel_problem() else ():
        if (gradient := parameter.grad) is not None:
            # Only a slice keeps the memory when the gradient is cleared.
            earlier.append((parameter, gradient._slice(0, gradient.shape[0])))
            parameter.clear_gradient(False)
    paddle.autograd.backward([loss], [seed], retain_graph)
    for parameter, kept in earlier:
        parameter.grad = kept if parameter.grad is None else _sum(kept, parameter.grad)
