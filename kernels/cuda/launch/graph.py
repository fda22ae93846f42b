"""Capturing launches in a CUDA graph, without any framework's help."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from bert_parity.kernels.cuda.launch.runtime import cupy_stream, on_device

_capturing = threading.Lock()  # backward passes run on threads of their own


@functools.cache
def _cuda() -> Any:
    from cupy import cuda

    return cuda


@functools.cache
def _capture_stream(device: int) -> Any:
    """The caller's stream may be the default one, which cannot be captured."""
    return _cuda().Stream(non_blocking=True)


class Graph:
    __slots__ = ("_captured", "_device")

    def __init__(self, captured: Any, device: int) -> None:
        self._captured, self._device = captured, device

    def launch(self, stream: int) -> None:
        with on_device(self._device):
            self._captured.launch(cupy_stream(stream, self._device))


def capture(device: int, launch_on: Callable[[int], None]) -> Graph:
    """The graph of what `launch_on(stream)` queues. Nothing runs yet."""
    with _capturing, on_device(device):
        stream = _capture_stream(device)
        stream.begin_capture()
        try:
            launch_on(stream.ptr)
        finally:
            captured = stream.end_capture()
    return Graph(captured, device)
