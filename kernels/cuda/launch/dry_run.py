"""Running ops on made-up addresses, to learn what they launch and allocate without touching the device."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.runtime import Kernel, Launch, Queue

# The top 16 bits of a made-up address, and of the placeholder for a tensor map. No other field of a struct
# can be mistaken for either: as a size it would be negative, and as a float NaN.
ADDRESS_TAG, DERIVED_TAG, TAG_SHIFT = 0xFFF5, 0xFFF6, 48

# Made-up regions lie at least two margins apart, since a tensor map's base may be just outside its buffer.
MARGIN = 2**30
_BLOCK_ALIGNMENT = 512


class Derived(NamedTuple):
    """Bytes of a struct that hold `address` in a form of their own, which `encode` makes."""

    encode: Callable[[int], bytes]
    address: int
    size: int


class Region:
    """A range of made-up addresses: one of the ops' inputs, or one of their allocations."""

    __slots__ = ("born", "died", "size", "start")

    def __init__(self, start: int, size: int, born: int) -> None:
        self.start, self.size, self.born = start, size, born
        self.died: int | None = None


class _Owner:
    """Notes when the last buffer over a region is dropped, as a framework's allocator would."""

    __slots__ = ("_clock", "region")

    def __init__(self, region: Region, clock: itertools.count[int]) -> None:
        self.region, self._clock = region, clock

    def __del__(self) -> None:
        self.region.died = next(self._clock)


def region_of(buffer: Buffer) -> Region:
    return buffer.owner.region


class DryQueue(Queue):
    """A queue that only takes notes."""

    def __init__(self, real: Queue) -> None:
        super().__init__(self._allocate, real.device, real.stream, real.hopper)
        self.launches: list[Launch] = []
        self.prepared: list[Kernel] = []
        self.derived: list[Derived] = []
        self.regions: list[Region] = []
        self.allocations: list[Region] = []
        self._clock = itertools.count()
        self._free = (ADDRESS_TAG << TAG_SHIFT) + MARGIN

    def stand_in(self, like: Buffer) -> Buffer:
        """A buffer of the same layout and alignment, at a made-up address."""
        region = Region(self._free + like.pointer % 16, like.span, next(self._clock))
        self._free += (region.size // MARGIN + 3) * MARGIN
        self.regions.append(region)
        owner = _Owner(region, self._clock)
        return Buffer(region.start, like.shape, like.dtype, owner, like.device, like.strides)

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        buffer = self.stand_in(Buffer(0, shape, dtype, device=self.device))
        self.allocations.append(region_of(buffer))
        return buffer

    def launch_all(self, launches: Iterable[Launch]) -> None:
        self.launches += launches

    def prepare(self, *kernels: Kernel) -> None:
        self.prepared += kernels

    def derive(self, make: Callable[[int], bytes], pointer: int, size: int) -> bytes:
        if pointer >> TAG_SHIFT != ADDRESS_TAG:  # A real buffer, which the ops were not given as an input.
            return make(pointer)
        self.derived.append(Derived(make, pointer, size))
        return (DERIVED_TAG << TAG_SHIFT | len(self.derived) - 1).to_bytes(8, "little").ljust(size, b"\0")

    def can_launch_graphs(self) -> bool:
        return False


class BlockLayout(NamedTuple):
    """Where regions lie in one block of memory."""

    offsets: dict[Region, int]
    size: int


def _aligned(region: Region) -> int:
    return region.size + -region.size % _BLOCK_ALIGNMENT


def lay_out(regions: Iterable[Region], tightly: bool = False) -> BlockLayout:
    """Regions share memory unless their lives overlap. Those that are still alive come first, in order.

    The others take the first gap that fits, largest first, so that a small, long-lived one splits no gap.
    `tightly` treats the living ones so too, which saves memory and takes long if they are many.
    """
    offsets: dict[Region, int] = {}
    floor, temporaries = 0, []
    for region in regions:
        if region.died is None and not tightly:
            offsets[region], floor = floor, floor + _aligned(region)
        else:
            temporaries.append((region, math.inf if region.died is None else region.died))
    placed: list[tuple[int, int, int, float]] = []
    if tightly:
        # A model's first layer often differs a little from the rest. Placed last, it fits around them.
        temporaries.reverse()
    for region, death in sorted(temporaries, key=lambda pair: -pair[0].size):
        start, size = floor, _aligned(region)
        for taken_from, taken_to, born, died in placed:
            if born < death and region.born < died and start + size > taken_from:
                start = max(start, taken_to)
        offsets[region] = start
        bisect.insort(placed, (start, start + size, region.born, death))
    return BlockLayout(offsets, max((end for _, end, _, _ in placed), default=floor))
