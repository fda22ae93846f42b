"""Replaying a sequence of ops from a CUDA graph, where launching them takes longer than running them.

What a sequence launches is a pure function of its settings, its shapes and its addresses, and a caching
allocator hands out the same addresses step after step. So a graph is looked up under all three. It owns no
memory and copies nothing, and a call that finds none simply runs the ops: the bits are the same either way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch import graph
from bert_parity.kernels.cuda.launch.runtime import Allocator
from bert_parity.kernels.ops.checks import ALIGNMENT

Buffers = Sequence[Buffer | None]
Ops = Callable[[Context], Buffers]

_SCRATCH_ALIGNMENT = 512


class _Place(NamedTuple):
    """Where one of the ops' allocations lies: in a result, or at an offset in the scratch memory."""

    result: int | None
    offset: int


class _Script(NamedTuple):
    """The memory that the ops ask for, in their order."""

    results: list[tuple[tuple[int, ...], str] | None]
    places: list[_Place]
    scratch_bytes: int


@dataclass(eq=False, slots=True)
class _Form:
    script: _Script | None = None


@dataclass(slots=True)
class _Site:
    visited: bool = False
    graph: graph.Graph | None = None


@functools.lru_cache(maxsize=512)
def _form(*description: Hashable) -> _Form:
    return _Form()


@functools.lru_cache(maxsize=1024)
def _site(form: _Form, *addresses: int) -> _Site:
    return _Site()


def replay_stream(ctx: Context) -> int | None:
    """The stream on which graphs would run: None on the host, and inside the caller's own capture."""
    queue = ctx._queue
    if queue is None or ctx.device is None or graph.is_capturing(queue.stream):
        return None
    return queue.stream


def replayed(
    ctx: Context, run: Ops, inputs: Buffers, settings: Hashable, lasting: Allocator | None = None
) -> Buffers:
    """`run(ctx)`, from a graph if it has run at these addresses before.

    `run` must only queue ops, touch no memory but `inputs` and its own allocations, and return whole
    allocations. All else that it depends on belongs in `settings`. A caller that keeps the results' and the
    scratch memory from call to call lends it through `lasting`.
    """
    stream = replay_stream(ctx)
    if stream is None or ctx.device is None:
        return run(ctx)
    layouts = [x and (x.shape, x.dtype, x.strides, x.device, x.pointer % ALIGNMENT) for x in inputs]
    form = _form(settings, ctx.backend, ctx.device, *layouts)
    if form.script is None:
        form.script, first_results = _rehearse(ctx, stream, run)
        return first_results

    script, allocate = form.script, lasting or ctx.empty
    results = [None if layout is None else allocate(*layout) for layout in script.results]
    scratch = allocate((script.scratch_bytes,), "uint8")
    site = _site(form, *[x.pointer for x in (*inputs, *results, scratch) if x])
    if site.graph is None:

        def run_on(chosen: int) -> None:
            run(Context(_placing(script, results, scratch), ctx.device, chosen))

        if not (site.visited or lasting):  # addresses that never come back are not worth a capture
            site.visited = True
            run_on(stream)
            return results
        site.graph = graph.capture(ctx.device, run_on)
    site.graph.launch(stream)
    return results


def _rehearse(ctx: Context, stream: int, run: Ops) -> tuple[_Script, Buffers]:
    """Run the ops, which also loads their kernels, and note what they allocate."""
    allocations: list[Buffer] = []

    def allocate(shape: tuple[int, ...], dtype: str) -> Buffer:
        allocations.append(ctx.empty(shape, dtype))
        return allocations[-1]

    results = run(Context(allocate, ctx.device, stream))
    positions = {id(result.owner): position for position, result in enumerate(results) if result}
    places, end = [], 0
    for allocation in allocations:
        position = positions.get(id(allocation.owner))
        places.append(_Place(position, end if position is None else 0))
        if position is None:
            end += -(-allocation.span // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
    if sum(place.result is not None for place in places) != sum(result is not None for result in results):
        raise RuntimeError("replayed ops must return distinct buffers that they allocated themselves")
    layouts = [None if result is None else (result.shape, result.dtype) for result in results]
    return _Script(layouts, places, end), results


def _placing(script: _Script, results: Buffers, scratch: Buffer) -> Allocator:
    """An allocator that deals out memory which is already there."""
    places = iter(script.places)

    def allocate(shape: tuple[int, ...], dtype: str) -> Buffer:
        position, offset = next(places)
        home = scratch if position is None else results[position]
        assert home is not None
        return Buffer(home.pointer + offset, shape, dtype, home.owner, home.device)

    return allocate
