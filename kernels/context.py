"""What a framework lends to the ops for one call: its allocator, its device and its stream."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec

import numpy as np

from bert_parity.kernels.backends import backend_name
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.cuda.launch import staging
from bert_parity.kernels.cuda.launch.runtime import Allocator, Queue
from bert_parity.kernels.cuda.launch.script import Buffers, DryQueue, Script
from bert_parity.kernels.cuda.rows.reduce import add_partials

_Arguments = ParamSpec("_Arguments")
Key = int | Buffer | None


@functools.lru_cache(maxsize=256)
def _script_slot(*description: Hashable) -> list[Script]:
    return []


def allocate_with_numpy(shape: tuple[int, ...], dtype: str) -> Buffer:
    return Buffer.of(np.empty(shape, NUMPY_DTYPES[dtype]))


class Context:
    """The first argument of every op. Make one for each forward or backward call.

    `allocate(shape, dtype)` returns uninitialised memory of the framework's on `device` (None: the host),
    which must stay valid for work queued on `stream` even after its buffer is dropped.
    """

    __slots__ = ("_queue", "backend", "device", "empty")

    def __init__(self, allocate: Allocator = allocate_with_numpy, device: int | None = None, stream: int = 0):
        self.empty = allocate
        self.device = device
        self.backend = backend_name(device)
        hopper = self.backend.startswith("cuda-hopper")
        self._queue: Queue | None = None
        if device is not None:
            self._queue = Queue(allocate, device, stream, hopper)
        elif self.backend != "numpy":
            self._queue = staging.queue(hopper)

    def run(
        self,
        on_host: Callable[_Arguments, None],
        on_cuda: Callable[Concatenate[Queue, _Arguments], None],
        *inputs: _Arguments.args,
        **outputs: _Arguments.kwargs,
    ) -> None:
        """Call one of an op's two implementations. They write to their keyword arguments alone."""
        if self._queue is None:
            with np.errstate(all="ignore"):  # overflow is a result, which loss scaling looks for
                on_host(*inputs, **outputs)
        elif self.device is None:
            staging.run(self._queue, on_cuda, inputs, outputs)
        else:
            on_cuda(self._queue, *inputs, **outputs)

    def repeat(
        self,
        run: Callable[[Context, Buffers, Key], Buffers],
        settings: Hashable,
        inputs: Buffers,
        key: Key = None,
        first_site: int = 0,
    ) -> Buffers:
        """`run(self, inputs, key)` on a device, at a fraction of its cost to the host once a shape is known.

        `run` must only call ops, and return distinct buffers that they allocated. All that it depends on,
        but for its arguments, belongs in `settings`. `first_site` is added to its dropout sites.
        """
        assert self._queue is not None and self.device is not None
        layouts = [x and (x.shape, x.dtype, x.strides, x.device, x.pointer % 16) for x in inputs]
        key_layout = (key.shape, key.dtype, key.device) if isinstance(key, Buffer) else key is None
        slot = _script_slot(settings, self.backend, self.device, key_layout, *layouts)
        if not slot:
            dry = copy.copy(self)
            dry._queue = notes = DryQueue(self._queue, inputs, key)
            dry.empty = notes.empty
            slot.append(Script(notes, run(dry, notes.inputs, notes.key)))
        return slot[0].run(self._queue, inputs, key, first_site)

    @contextmanager
    def summing_last(self) -> Iterator[None]:
        """The gradients of weights are whole only when this ends, so that one launch can finish them all."""
        queue = self._queue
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
        if self._queue is None or buffer.device is None:
            return buffer.array().copy()
        result = allocate_with_numpy(buffer.shape, buffer.dtype)
        self._queue.copy(result, buffer)
        return result.owner

    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of `array` in the framework's memory. On a device, this waits for the stream."""
        result = self.empty(array.shape, array.dtype.name)
        if self._queue is None or self.device is None:
            result.array()[...] = array
        else:
            self._queue.copy(result, Buffer.of(np.ascontiguousarray(array)))
        return result
