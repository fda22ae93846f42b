"""Whether Paddle's own kernels work on the current device, and whether it has static graphs for us.

A build with no machine code for the card runs every kernel as a no-op and raises nothing. That is what
paddlepaddle-gpu 2.6.2 does on Hopper.
"""

from __future__ import annotations

import functools
import warnings

import numpy as np
import paddle

from bert_parity.encoders.paddle.memory import current_device, place_of

__all__ = ["DeadKernelsWarning", "kernel_problem"]


class DeadKernelsWarning(RuntimeWarning):
    """The fused encoder works on this device, but nothing that Paddle computes around it does."""


def static_problem() -> str | None:
    """Why the encoder cannot be part of a static program here, if it cannot."""
    if paddle.__version__.startswith("2.") or hasattr(paddle.static, "register_op"):
        return None
    return f"static graphs need Paddle 2.6 or at least 3.3, and this is {paddle.__version__}"


def _add(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (paddle.to_tensor(first) + paddle.to_tensor(second)).numpy()


@functools.cache
def _problem(device: int | None) -> str | None:
    first, second = np.arange(8, dtype=np.float32) * 37 + 1009, np.arange(8, dtype=np.float32) * -5 + 0.25
    try:
        with paddle.base.dygraph.guard(place_of(device)):
            if np.array_equal(_add(first, second), first + second):
                return None
        outcome = "gives a wrong result"
    except (OSError, RuntimeError) as error:
        outcome = f"fails ({' '.join(str(error).split())[-200:]})"
    return (
        f"Paddle {paddle.__version__}'s own kernels do not work on {paddle.device.get_device()}: a known sum "
        f"{outcome}. Install a Paddle build made for this card"
    )


def kernel_problem() -> str | None:
    """Why Paddle's own kernels cannot be trusted on the current device, or None if they can."""
    return _problem(current_device())


def warn_about_dead_kernels() -> None:
    if problem := kernel_problem():
        message = (
            f"{problem}. The fused encoder and its gradients are right, but any Paddle op around it is not: "
            "embeddings, losses, casts, optimisers and gradient accumulation."
        )
        warnings.warn(message, DeadKernelsWarning, stacklevel=3)
