"""Scratch memory whose address stays the same from call to call, as a CUDA graph needs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import TOKEN_COUNTS
from bert_parity.kernels.cuda.launch.readback import Readback

MOST_WORKSPACES = 4
MOST_BYTES = 2**28
_LEAST_BYTES, _MOST_DOUBLED_BYTES = 2**24, 2**26


def rounded_block(ctx: Context, size: int) -> Buffer:
    """`size` bytes and up to an eighth more, since few sizes make an allocator repeat its addresses."""
    grain = 1 << max(size.bit_length() - 4, 0)
    return ctx.empty((size + -size % grain,), "uint8")


class Workspace:
    """One block of the framework's memory, for the passes on one stream, which use it in turn."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._block: Buffer | None = None
        self._lock = threading.Lock()

    @staticmethod
    def of(ctx: Context) -> Workspace:
        assert ctx.queue is not None
        return _workspace(ctx.empty, ctx.queue.device, ctx.queue.stream)

    @functools.cached_property
    def counts(self) -> Readback:
        """For those of a `MaskIndex`. It is lent with the block."""
        return Readback(self._device, TOKEN_COUNTS)

    @contextmanager
    def lend(self, ctx: Context, size: int) -> Iterator[Buffer]:
        """Memory for the work that is queued meanwhile. More than `MOST_BYTES` is not kept afterwards."""
        with self._lock:
            if self._block is None or self._block.size < size:
                self._block = None  # So that the new one can take its place.
                if size > MOST_BYTES:
                    yield rounded_block(ctx, size)
                    return
                # Growing moves the block, and every graph is then captured again. So a small one doubles.
                doubled = max(_LEAST_BYTES, 1 << (size - 1).bit_length())
                self._block = rounded_block(ctx, doubled if doubled <= _MOST_DOUBLED_BYTES else size)
            yield self._block


@functools.lru_cache(maxsize=MOST_WORKSPACES)
def _workspace(allocator: Hashable, device: int, stream: int) -> Workspace:
    return Workspace(device)
