"""Repeating a sequence of ops on a device, at little cost to the host once its shapes are known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from bert_parity.kernels.backends import replay_is_on
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.dry_run import DryQueue, lay_out, region_of
from bert_parity.kernels.cuda.launch.runtime import Allocator, Queue
from bert_parity.kernels.cuda.launch.script import Home, KeyField, Script

Buffers = Sequence[Buffer | None]
Key = int | Buffer | None
Ops = Callable[[Context, Buffers, Key], Buffers]

_KEY_BASE = 0


class _Scripted:
    """A script whose addresses are the dropout key, the inputs, the results and the scratch."""

    def __init__(self, ctx: Context, queue: Queue, run: Ops, inputs: Buffers, key: Key) -> None:
        dry = DryQueue(queue)
        # A key that is a number is filled in like an address, and so stands in as one.
        dry_key = dry.stand_in(key if isinstance(key, Buffer) else Buffer(0, (), "int64"))
        dry_inputs = [x and dry.stand_in(x) for x in inputs]
        given = None if key is None else dry_key if isinstance(key, Buffer) else dry_key.pointer
        results = run(ctx.on_queue(dry), dry_inputs, given)

        bases = [region_of(x) for x in (dry_key, *dry_inputs, *results) if x]
        homes = {region: Home(base) for base, region in enumerate(bases)}
        if len(homes) != len(bases):
            raise RuntimeError("repeated ops must return distinct buffers that they allocated themselves")
        scratch = lay_out(region for region in dry.allocations if region not in homes)
        homes |= {region: Home(len(bases), offset) for region, offset in scratch.offsets.items()}
        self.script = Script(dry, dry.launches, homes, KeyField(_KEY_BASE, isinstance(key, Buffer)))
        self.results = [x and (x.shape, x.dtype) for x in results]
        self.scratch_bytes = scratch.size


@functools.lru_cache(maxsize=512)
def _slot(*description: Hashable) -> list[_Scripted]:
    return []


def graph_stream(ctx: Context) -> int | None:
    """The stream on which graphs would run. None on the host, in the caller's capture, or with replay off."""
    queue = ctx.queue
    if queue is None or ctx.device is None or not replay_is_on() or not queue.can_launch_graphs():
        return None
    return queue.stream


def repeat(
    ctx: Context,
    run: Ops,
    settings: Hashable,
    inputs: Buffers,
    key: Key = None,
    *,
    first_site: int = 0,
    graphs: bool = False,
    allocate: Allocator | None = None,
) -> Buffers:
    """`run(ctx, inputs, key)`, from a script.

    `run` must only call ops, and return distinct buffers that they allocated.

    Args:
        settings: All that `run` depends on but its arguments, other buffers included.
        first_site: Added to every dropout site, so that the layers of a stack share one script.
        graphs: The same addresses tend to come back, so CUDA graphs pay.
        allocate: Where the results and the scratch come from, if not from `ctx`.
    """
    queue = ctx.queue
    if queue is None or ctx.device is None:
        return run(ctx, inputs, key)
    layouts = [x and (x.shape, x.dtype, x.strides, x.device, x.pointer % 16) for x in inputs]
    key_layout = (key.shape, key.dtype, key.device) if isinstance(key, Buffer) else key is None
    slot = _slot(settings, ctx.backend, ctx.device, key_layout, *layouts)
    if not slot:
        slot.append(_Scripted(ctx, queue, run, inputs, key))
    scripted, empty = slot[0], allocate or ctx.empty

    results = [layout and empty(*layout) for layout in scripted.results]
    scratch = empty((scripted.scratch_bytes,), "uint8")
    key_base = key.pointer if isinstance(key, Buffer) else (key or 0) % 2**64
    addresses = key_base, *[x.pointer for x in (*inputs, *results, scratch) if x]
    # A key that is a number would be part of the graph, and is new on every call.
    if graphs and not first_site and not isinstance(key, int) and graph_stream(ctx) is not None:
        scripted.script.replay(queue, addresses)
    else:
        scripted.script.launch(queue, addresses, first_site)
    return results
