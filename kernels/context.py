"""What a framework lends to the ops for one call: its allocator, its device and its stream."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec

import numpy as np

from bert_parity.kernels.backends import backend_name
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.cuda.launch import staging
from bert_parity.kernels.cuda.launch.runtime import Allocator, Queue
from bert_parity.kernels.cuda.rows.reduce import add_partials

_Arguments = ParamSpec("_Arguments")


def allocate_with_numpy(shape: tuple[int, ...], dtype: str) -> Buffer:
    return Buffer.of(np.empty(shape, NUMPY_DTYPES[dtype]))


class Context:
    """The first argument of every op. Make one for each forward or backward call.

    `allocate(shape, dtype)` returns uninitialised memory of the framework's on `device` (None: the host),
    which must stay valid for work queued on `stream` even after its buffer is dropped.
    """

    __slots__ = ("backend", "device", "empty", "queue")

    def __init__(self, allocate: Allocator = allocate_with_numpy, device: int | None = None, stream: int = 0):
        self.empty = allocate
        self.device = device
        self.backend = backend_name(device)
        hopper = self.backend.startswith("cuda-hopper")
        self.queue: Queue | None = None
        if device is not None:
            self.queue = Queue(allocate, device, stream, hopper)
        elif self.backend != "numpy":
            self.queue = staging.queue(hopper)

    def run(
        self,
        on_host: Callable[_Arguments, None],
        on_cuda: Callable[Concatenate[Queue, _Arguments], None],
        *inputs: _Arguments.args,
        **outputs: _Arguments.kwargs,
    ) -> None:
        """Call one of an op's two implementations. They write to their keyword arguments alone."""
        if self.queue is None:
            with np.errstate(all="ignore"):  # overflow is a result, which loss scaling looks for
                on_host(*inputs, **outputs)
        elif self.device is None:
            staging.run(self.queue, on_cuda, inputs, outputs)
        else:
            on_cuda(self.queue, *inputs, **outputs)

    def on_queue(self, queue: Queue) -> Context:
        """The same context, but launching and allocating through `queue`."""
        other = copy.copy(self)
        other.queue, other.empty = queue, queue.empty
        return other

    @contextmanager
    def summing_last(self) -> Iterator[None]:
        """The gradients of weights are whole only when this ends, so that one launch can finish them all."""
        queue = self.queue
        if queue is None or self.device is None:
            yield
            return
        sums = queue.late_sums = []
        try:
            yield
        finally:
            queue.late_sums = None
        add_partials(queue, *sums)

    def download(self, buffer: Buffer) -> np.ndarray:
        """A NumPy copy of a contiguous buffer. On a device, this waits for the stream."""
        if self.queue is None or buffer.device is None:
            return buffer.array().copy()
        array = np.empty(buffer.shape, NUMPY_DTYPES[buffer.dtype])
        self.queue.copy(Buffer(array.ctypes.data, buffer.shape, buffer.dtype), buffer)
        return array

    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of `array` in the framework's memory."""
        result = self.empty(array.shape, array.dtype.name)
        if self.queue is None or self.device is None:
            result.array()[...] = array
        else:
            # A new array is not pinned, so the driver has read it when the call returns.
            self.queue.copy(result, Buffer.of(np.array(array, order="C")), wait=False)
        return result

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        result = self.empty(shape, dtype)
        if self.queue is None or self.device is None:
            result.array()[...] = 0
        else:
            self.queue.clear(result)
        return result
