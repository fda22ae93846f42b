"""A sequence of launches, written down once for a shape and then repeated at any addresses.

Checking arguments and packing structs takes the host longer than a layer's kernels take the card. So the
ops are run once, dry, on made-up addresses that no other field of a struct can be mistaken for. A repeat
allocates, puts real addresses where those stood, and launches: the same kernels with the same arguments.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import SITE_AFTER_KEY, ceil_div
from bert_parity.kernels.cuda.launch.runtime import Kernel, Launch, Queue, load_kernels

Buffers = Sequence[Buffer | None]

# A made-up address is a tag, an 8-bit name and a 40-bit offset. As other fields, the tags would be large
# negative sizes or NaN.
_ADDRESS_TAG, _DERIVED_TAG = 0xFFF5, 0xFFF6
_NAME_SHIFT, _ZERO_OFFSET = 40, 2**39
_KEY = 0  # the dropout key's name; the inputs follow, then the allocations
_SCRATCH_ALIGNMENT = 512


def _address(name: int) -> int:
    return _ADDRESS_TAG << 48 | name << _NAME_SHIFT | _ZERO_OFFSET


class _Owner(NamedTuple):
    name: int
    lifetime: _Lifetime


class _Lifetime:
    """Notes when the last buffer over an allocation is dropped, as a framework's allocator would."""

    def __init__(self, events: list[int], name: int):
        self.events, self.name = events, name
        events.append(name)

    def __del__(self) -> None:
        self.events.append(self.name)


class DryQueue(Queue):
    """A queue that only takes notes."""

    def __init__(self, real: Queue, inputs: Buffers, key: int | Buffer | None):
        self.spans: dict[int, int] = {}
        self.events: list[int] = []
        self.launches: list[tuple[Kernel, int, bytes]] = []
        self.prepared: list[Kernel] = []
        self.derived: list[tuple[Callable[[int], bytes], int]] = []
        self.inputs = [x and self._stand_in(x, name) for name, x in enumerate(inputs, start=_KEY + 1)]
        self.key = (
            self._stand_in(key, _KEY) if isinstance(key, Buffer) else key if key is None else _address(_KEY)
        )
        super().__init__(self._allocate, real.device, real.stream, real.hopper)

    @staticmethod
    def _stand_in(x: Buffer, name: int) -> Buffer:
        return Buffer(_address(name) + x.pointer % 16, x.shape, x.dtype, None, x.device, x.strides)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        name = 1 + len(self.inputs) + len(self.spans)
        assert name < 256
        buffer = Buffer(_address(name), shape, dtype, _Owner(name, _Lifetime(self.events, name)), self.device)
        self.spans[name] = buffer.span
        return buffer

    def launch(self, kernel: Kernel, blocks: int, parameters: bytes) -> None:
        self.launches += [(kernel, blocks, parameters)] * (blocks > 0)

    def prepare(self, *kernels: Kernel) -> None:
        self.prepared += kernels

    def derive(self, make: Callable[[int], bytes], pointer: int, size: int) -> bytes:
        self.derived.append((make, pointer))
        return (_DERIVED_TAG << 48 | len(self.derived) - 1).to_bytes(8, "little").ljust(size, b"\0")


def _lay_out(spans: dict[int, int], events: list[int]) -> tuple[dict[int, int], int]:
    """Offsets of temporaries in one block of scratch, and its size. Each has two `events`.

    The largest take the first gap that fits first, so that a small, long-lived one splits no gap.
    """
    births = {name: time for time, name in reversed(list(enumerate(events)))}
    deaths = {name: time for time, name in enumerate(events) if time != births[name]}
    placed: list[tuple[int, int, int, int]] = []
    offsets: dict[int, int] = {}
    for name in sorted(spans, key=spans.__getitem__, reverse=True):
        start, size = 0, ceil_div(spans[name], _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        birth, death = births[name], deaths.get(name, len(events))
        for taken_from, taken_to, born, died in placed:
            if born < death and birth < died and start + size > taken_from:
                start = max(start, taken_to)
        offsets[name] = start
        bisect.insort(placed, (start, start + size, birth, death))
    return offsets, max((end for _, end, _, _ in placed), default=0)


class Script:
    """What a dry run launched. Its `results` must be distinct, whole allocations of its own."""

    def __init__(self, dry: DryQueue, results: Buffers):
        self._results = [x and (x.shape, x.dtype) for x in results]
        kept = [x.owner.name for x in results if x]
        temporaries = {name: span for name, span in dry.spans.items() if name not in kept}
        offsets, self._scratch_bytes = _lay_out(temporaries, dry.events)
        # For each name: the place of its base in `run`'s list, and what to add to a made-up offset.
        homes = {
            name: (home, 0)
            for home, name in enumerate([_KEY, *(n + 1 for n, x in enumerate(dry.inputs) if x), *kept])
        }
        homes |= {name: (len(homes), offset) for name, offset in offsets.items()}
        for name, x in enumerate([dry.key, *dry.inputs]):
            if isinstance(x, Buffer):
                homes[name] = homes[name][0], -(x.pointer % 16)

        def locate(address: int) -> tuple[int, int]:
            home, shift = homes[address >> _NAME_SHIFT & 0xFF]
            return home, address % 2**_NAME_SHIFT - _ZERO_OFFSET + shift

        load_kernels([*dry.prepared, *(kernel for kernel, *_ in dry.launches)], dry.device)
        self._launches: list[Launch] = []
        self._template = bytearray()
        for kernel, blocks, parameters in dry.launches:
            self._launches.append(Launch.of(kernel, blocks, dry.device, len(self._template), len(parameters)))
            self._template += parameters.ljust(self._launches[-1].layout.itemsize, b"\0")
        words = np.frombuffer(self._template, np.uint64)
        self._places = np.flatnonzero(words >> np.uint64(48) == _ADDRESS_TAG)
        located = np.array([locate(word) for word in words[self._places].tolist()], np.int64).reshape(-1, 2)
        self._homes, self._offsets = located[:, 0], located[:, 1].astype(np.uint64)
        self._sites = self._places[self._homes == _KEY] + SITE_AFTER_KEY[isinstance(dry.key, Buffer)]
        self._derived = []
        for place in np.flatnonzero(words >> np.uint64(48) == _DERIVED_TAG).tolist():
            make, pointer = dry.derived[int(words[place]) % 2**32]
            self._derived.append((8 * place, make, *locate(pointer)))

    def run(self, queue: Queue, inputs: Buffers, key: int | Buffer | None, first_site: int) -> Buffers:
        empty = queue.empty
        results = [layout and empty(*layout) for layout in self._results]
        scratch = empty((self._scratch_bytes,), "uint8")
        bases = [key.pointer if isinstance(key, Buffer) else (key or 0) % 2**64]
        bases += [x.pointer for x in (*inputs, *results, scratch) if x]

        parameters = self._template.copy()
        words = np.frombuffer(parameters, np.uint64)
        words[self._places] = np.array(bases, np.uint64)[self._homes] + self._offsets
        if first_site:
            words[self._sites] += np.uint64(first_site)
        for place, make, home, offset in self._derived:
            made = make(bases[home] + offset)
            parameters[place : place + len(made)] = made
        queue.launch_all(self._launches, parameters)
        return results
