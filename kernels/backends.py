"""Which back end serves a call, and whether it may replay CUDA graphs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bert_parity.kernels.cuda.launch import runtime
from bert_parity.kernels.cuda.launch.runtime import cuda_problem

__all__ = ["BACKENDS", "backend_name", "cuda_problem", "use_backend", "use_replay"]

BACKENDS = ("auto", "cuda", "cuda-portable")

# Process-wide, not per thread: frameworks run backward passes on threads of their own.
_requested = os.environ.get("BERT_PARITY_BACKEND") or "auto"
_replay = os.environ.get("BERT_PARITY_REPLAY") != "0"


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose one of {', '.join(BACKENDS)}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose the back end for the whole process, in place of $BERT_PARITY_BACKEND.

    Under "auto", NumPy serves host tensors and CUDA serves device tensors. Under "cuda", host tensors are
    staged through the CUDA kernels. "cuda-portable" does the same, and keeps a Hopper card off its own
    kernels. A backward pass must run under the same choice as its forward pass.
    """
    global _requested
    previous, _requested = _requested, _checked(name)
    try:
        yield
    finally:
        _requested = previous


@contextmanager
def use_replay(on: bool) -> Iterator[None]:
    """Turn CUDA graphs on or off for the whole process, in place of $BERT_PARITY_REPLAY. No bit changes."""
    global _replay
    previous, _replay = _replay, on
    try:
        yield
    finally:
        _replay = previous


def replay_is_on() -> bool:
    return _replay


def backend_name(device: int | None) -> str:
    """What serves tensors on this CUDA device, or on the host for None.

    One of "numpy", "cuda-hopper" and "cuda-portable", the last two with "-staged" for host tensors.
    Raises RuntimeError if that would be CUDA and CUDA cannot run.
    """
    if _checked(_requested) == "auto" and device is None:
        return "numpy"
    if problem := cuda_problem():
        raise RuntimeError(f"the CUDA kernels cannot run: {problem}")
    card = runtime.card(runtime.current_device() if device is None else device)
    name = "cuda-hopper" if card.is_hopper and _requested != "cuda-portable" else "cuda-portable"
    return f"{name}-staged" if device is None else name
