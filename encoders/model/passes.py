"""A body's forward and backward passes, each as one script over a few blocks of memory.

A pass reads its inputs from its block and leaves its outputs there, so the addresses of its CUDA graph are
only those of the parameters and of the blocks. In training, the forward block is what backward needs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from bert_parity.encoders.core.operation import Call, Part
from bert_parity.encoders.core.parameters import ParameterLayout
from bert_parity.encoders.layer.tape import Tape
from bert_parity.encoders.model.body import Body
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import select
from bert_parity.kernels.cuda.launch.dry_run import BlockLayout, DryQueue, Region, lay_out, region_of
from bert_parity.kernels.cuda.launch.runtime import SpareRows
from bert_parity.kernels.cuda.launch.script import Home, Script


class Signature(NamedTuple):
    """All that the launches of a pass depend on, besides the card."""

    body: Body
    parameters: ParameterLayout
    rows: int
    sequences: int
    input_width: int
    input_dtype: str
    drops: bool
    wanted: tuple[bool, ...]
    """Whether the input and each parameter need a gradient. Empty in inference."""
    padded: bool
    """The rows were packed from a padded batch, and go back into one. So nobody sees the spare ones."""


class Inputs(NamedTuple):
    """What the caller puts into a forward block. The offsets and the origins are columns."""

    rows: Part
    offsets: Part
    key: Part
    """Only read if the pass drops."""
    origins: Part
    """Only read if the batch was padded, and the body needs them."""


class Forward(NamedTuple):
    """Its addresses are the parameters' and then the block's."""

    script: Script
    size: int
    inputs: Inputs
    outputs: list[Part]


class Backward(NamedTuple):
    """Its addresses are the parameters', the forward block's, its own block's and the gradients' block's."""

    script: Script
    size: int
    d_outputs: list[Part]
    """Of the outputs that have a gradient."""
    d_input: Part | None
    gradients_size: int
    gradients: list[Part | None]


def _part(block: BlockLayout, buffer: Buffer) -> Part:
    region = region_of(buffer)
    return Part(block.offsets[region] + buffer.pointer - region.start, buffer.shape, buffer.dtype)


class _DryRun:
    """A body on made-up addresses. Making one runs the forward pass."""

    def __init__(self, ctx: Context, signature: Signature) -> None:
        assert ctx.queue is not None
        dry = self._dry = DryQueue(ctx.queue)
        self._parameters = [
            dry.stand_in(Buffer(0, shape, dtype, device=ctx.device))
            for shape, dtype in signature.parameters.items
        ]
        self._x = dry.empty((signature.rows, signature.input_width), signature.input_dtype)
        offsets = dry.empty((signature.sequences + 1, 1), "int32")
        key, origins = dry.empty((1, 1), "int64"), dry.empty((signature.rows, 1), "int32")
        self._inputs = self._x, offsets, key, origins
        if signature.padded and not signature.wanted:
            # A pooler with as many rows skips none: each of its sequences has a token.
            dry.spare_rows = SpareRows(signature.rows, select(offsets, signature.sequences))

        leaves = [
            x for x, wanted in zip((self._x, *self._parameters), signature.wanted, strict=False) if wanted
        ]
        self._tape = Tape(Call(ctx.on_queue(dry)), leaves)
        self._outputs = signature.body.run(
            self._tape,
            self._x,
            offsets.reshape(offsets.size),
            self._parameters,
            key if signature.drops else None,
            origins.reshape(origins.size) if signature.padded and signature.body.needs_origins else None,
        )
        self._block = lay_out(dry.allocations, tightly=not signature.wanted)

    def _script(self, first_launch: int, blocks: Sequence[BlockLayout]) -> Script:
        homes: dict[Region, Home] = {region_of(x): Home(base) for base, x in enumerate(self._parameters)}
        for base, block in enumerate(blocks, start=len(self._parameters)):
            homes |= {region: Home(base, offset) for region, offset in block.offsets.items()}
        return Script(self._dry, self._dry.launches[first_launch:], homes)

    def forward(self) -> Forward:
        inputs, outputs = ([_part(self._block, x) for x in some] for some in (self._inputs, self._outputs))
        return Forward(self._script(0, [self._block]), self._block.size, Inputs(*inputs), outputs)

    def backward(self, given: Sequence[bool]) -> Backward:
        dry = self._dry
        first_launch, first_allocation = len(dry.launches), len(dry.allocations)
        outputs = [x for x, has_gradient in zip(self._outputs, given, strict=True) if has_gradient]
        d_outputs = [dry.empty(x.shape, x.dtype) for x in outputs]
        found = self._tape.gradients(outputs, d_outputs)
        d_input, d_parameters = found.get(self._x), [found.get(x) for x in self._parameters]

        gradients = lay_out(dict.fromkeys(region_of(x) for x in d_parameters if x))
        block = lay_out(
            region for region in dry.allocations[first_allocation:] if region not in gradients.offsets
        )
        return Backward(
            self._script(first_launch, [self._block, block, gradients]),
            block.size,
            [_part(block, x) for x in d_outputs],
            None if d_input is None else _part(block, d_input),
            gradients.size,
            [None if x is None else _part(gradients, x) for x in d_parameters],
        )


class Passes:
    """The scripts of one signature, each made when it is first needed."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._forward: Forward | None = None
        self._backward: dict[tuple[bool, ...], Backward] = {}

    def forward(self, ctx: Context) -> Forward:
        if self._forward is None:
            self._forward = _DryRun(ctx, self.signature).forward()
        return self._forward

    def backward(self, ctx: Context, given: tuple[bool, ...]) -> Backward:
        """`given` says which outputs have a gradient. What only the others depend on gets none."""
        if given not in self._backward:
            self._backward[given] = _DryRun(ctx, self.signature).backward(given)
        return self._backward[given]


@functools.lru_cache(maxsize=256)
def passes_for(signature: Signature, backend: str, device: int | None) -> Passes:
    return Passes(signature)
