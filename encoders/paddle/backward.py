"""A backward pass that is right even where Paddle's own kernels are dead (see `health`)."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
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


_parameters_of_loss: dict[int, Sequence[Any]] = {}


@functools.cache
def _divert_backward() -> None:
    """A tensor of Paddle 2 takes no attributes, so the method goes on its class, as Paddle's own does."""
    tensor_class: Any = paddle.Tensor
    stock = tensor_class.backward

    @functools.wraps(stock)
    def diverted(tensor: Any, grad_tensor: Any = None, retain_graph: bool = False) -> None:
        if id(tensor) not in _parameters_of_loss:
            return stock(tensor, grad_tensor, retain_graph)
        seed = paddle.to_tensor(np.array(1, np.float32)) if grad_tensor is None else grad_tensor
        return backward(tensor, seed, _parameters_of_loss[id(tensor)], retain_graph)

    tensor_class.backward = diverted


def start_by_ourselves(loss: Any, parameters: Sequence[Any]) -> None:
    """Have `loss.backward()` call `backward`. Paddle's own starts from a 1 that a kernel writes."""
    _divert_backward()
    _parameters_of_loss[id(loss)] = parameters
    weakref.finalize(loss, _parameters_of_loss.pop, id(loss))
