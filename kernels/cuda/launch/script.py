"""A sequence of launches, written down once for a shape and then repeated at any addresses.

Checking arguments and packing structs takes the host longer than a layer's kernels take the card. A script
holds the structs of a dry run, and a repeat only puts real addresses where the made-up ones stood: the same
kernels get the same arguments, and so give the same bits. Where the same addresses come back, as they do
under a caching allocator, the launches are captured in a CUDA graph.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bert_parity.kernels.cuda.launch import graph
from bert_parity.kernels.cuda.launch.arguments import DROPOUT
from bert_parity.kernels.cuda.launch.dry_run import (
    ADDRESS_TAG,
    DERIVED_TAG,
    MARGIN,
    TAG_SHIFT,
    DryQueue,
    Region,
)
from bert_parity.kernels.cuda.launch.runtime import Kernel, Launch, Queue

MOST_GRAPHS = 512
_WORD = 8


class Home(NamedTuple):
    """Where a made-up region really lies: at `offset` from one of the addresses that a repeat is given."""

    base: int
    offset: int = 0


class KeyField(NamedTuple):
    """The base that stands for the dropout key, and whether that is a pointer or the key itself."""

    base: int
    is_pointer: bool


@dataclass(slots=True)
class _Visits:
    """What is known of one script at one set of addresses."""

    seen: bool = False
    graph: graph.Graph | None = None


@functools.lru_cache(maxsize=MOST_GRAPHS)
def _visits(script: Script, addresses: Hashable) -> _Visits:
    return _Visits()


class Script:
    def __init__(
        self,
        dry: DryQueue,
        launches: Sequence[Launch],
        homes: Mapping[Region, Home],
        key: KeyField | None = None,
    ) -> None:
        """`launches` are some of those that `dry` noted, and `homes` has every region that they touch."""
        self._kernels = {*dry.prepared, *(x.kernel for x in launches if isinstance(x.kernel, Kernel))}
        self._template = b"".join(launch.parameters for launch in launches)
        ends = list(itertools.accumulate((len(launch.parameters) for launch in launches), initial=0))
        self._launches = [
            (launch.kernel, launch.blocks, slice(*span))
            for launch, span in zip(launches, itertools.pairwise(ends), strict=True)
        ]
        starts = np.array([region.start for region in dry.regions], np.uint64)

        def locate(addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Each address's base, and its distance from that, modulo 2**64."""
            found = np.searchsorted(starts, addresses + np.uint64(MARGIN), "right") - 1
            table = np.array([homes[dry.regions[index]] for index in found.tolist()], np.int64).reshape(-1, 2)
            return table[:, 0], addresses - starts[found] + table[:, 1].astype(np.uint64)

        words = np.frombuffer(self._template, np.uint64)
        tags = words >> np.uint64(TAG_SHIFT)
        self._places = np.flatnonzero(tags == ADDRESS_TAG)
        self._bases, self._offsets = locate(words[self._places])

        places = np.flatnonzero(tags == DERIVED_TAG)
        derived = [dry.derived[word % 2**TAG_SHIFT] for word in words[places].tolist()]
        self._derived = list(zip((places * _WORD).tolist(), derived, strict=True))
        self._derived_bases, self._derived_offsets = locate(np.array([d.address for d in derived], np.uint64))

        self._sites = self._places[:0]
        if key:
            field = DROPOUT.key_pointer if key.is_pointer else DROPOUT.key
            self._sites = (
                self._places[self._bases == key.base] + (DROPOUT.site.offset - field.offset) // _WORD
            )
        self._loaded = False

    def launch(self, queue: Queue, addresses: Sequence[int], first_site: int = 0) -> None:
        """`addresses` are the bases of the homes. `first_site` is added to every dropout site."""
        if not self._loaded:
            queue.prepare(*self._kernels)  # All together, so that new ones compile side by side.
            self._loaded = not isinstance(queue, DryQueue)
        bases, filled = np.array(addresses, np.uint64), bytearray(self._template)
        words = np.frombuffer(filled, np.uint64)
        words[self._places] = bases[self._bases] + self._offsets
        if first_site:
            words[self._sites] += np.uint64(first_site)
        pointers = (bases[self._derived_bases] + self._derived_offsets).tolist()
        for (place, (encode, _, size)), pointer in zip(self._derived, pointers, strict=True):
            filled[place : place + size] = queue.derive(encode, pointer, size)
        parameters = bytes(filled)
        queue.launch_all(
            [Launch(kernel, blocks, parameters[span]) for kernel, blocks, span in self._launches]
        )

    def replay(self, queue: Queue, *addresses: tuple[int, ...]) -> None:
        """`launch` at these addresses, joined; from a CUDA graph if they have been seen before.

        A graph owns no tensor memory and copies nothing, so nothing but its addresses can go out of date.
        """
        visits = _visits(self, addresses)
        if visits.graph is None:
            joined = list(itertools.chain(*addresses))
            if not visits.seen:  # Addresses that never come back are not worth a capture.
                self.launch(queue, joined)
                visits.seen = True
                return
            visits.graph = graph.capture(
                queue.device,
                lambda stream: self.launch(Queue(queue.empty, queue.device, stream, queue.hopper), joined),
            )
        visits.graph.launch(queue.stream)
