"""A whole body as one autograd node, replayed from CUDA graphs.

Each pass is three launches: rows are packed into its block, its graph runs, and rows are padded out of the
block into new tensors. Nothing that the caller keeps is ever written again, and the bits are those of a plain
run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from bert_parity.encoders.core.operation import Bridge, Buffers, Call, Operation, Part, Parts, Tensor, Wanted
from bert_parity.encoders.core.parameters import ParameterGroup
from bert_parity.encoders.layer import packing
from bert_parity.encoders.layer.packing import Packing
from bert_parity.encoders.model.body import Body
from bert_parity.encoders.model.forecast import capacity, forecast_for
from bert_parity.encoders.model.passes import Passes, Signature, passes_for
from bert_parity.encoders.recording import is_recording
from bert_parity.kernels import ops
from bert_parity.kernels.backends import backend_name, replay_is_on
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import RowSource
from bert_parity.kernels.core.sequences import bucket
from bert_parity.kernels.core.views import as_matrix
from bert_parity.kernels.cuda.gemm.library import MOST_OWN_ROWS
from bert_parity.kernels.workspace import Workspace, rounded_block

# Limits on tokens x width. Beyond the first, which also counts each layer whose tensors are kept, a block
# would pass 2 GiB in half precision, and all of it lives until backward ends. Beyond the second the host
# keeps ahead of the card anyway, so rows that need no packing are not worth copying.
_MOST_ELEMENTS = 2**26
_MOST_UNPADDED_ELEMENTS = 2**22


def can_replay(bridge: Bridge, like: Tensor) -> bool:
    return bridge.can_wait(like) and replay_is_on() and not is_recording()


class Replay(NamedTuple):
    """A body with its parameters as they are now. Make it before waiting for the token count."""

    bridge: Bridge
    body: Body
    parameters: Sequence[Tensor]
    group: ParameterGroup
    wanted: tuple[bool, ...]

    @staticmethod
    def of(bridge: Bridge, body: Body, x: Tensor, parameters: Sequence[Tensor]) -> Replay | None:
        """None unless the parameters are plain tensors on a CUDA device."""
        group = bridge.parameter_group(parameters)
        return group and Replay(bridge, body, parameters, group, bridge.wanted([x, *parameters]))

    def takes_spare_rows(self, tokens: int) -> bool:
        """Whether rows up to the bucket change no bit. Off Hopper, cuBLASLt orders sums by their size."""
        return tokens <= MOST_OWN_ROWS or backend_name(self.group.device) == "cuda-hopper"

    def pays(self, tokens: int, padded: bool) -> bool:
        if not self.takes_spare_rows(tokens):
            return False
        body = self.body
        elements, kept = tokens * body.width, len(body.layers) if self.wanted or body.every_layer else 1
        return 0 < elements * kept <= _MOST_ELEMENTS and (padded or elements <= _MOST_UNPADDED_ELEMENTS)

    def passes(self, call: Call, rows: int, sequences: int, width: int, dtype: str, padded: bool) -> Passes:
        ctx, group = call.ctx, self.group
        if group.device != ctx.device:
            raise ValueError(
                f"the parameters are on CUDA device {group.device} and the input is not; move them together"
            )
        sizes, drops = (rows, sequences, width), call.key is not None
        signature = Signature(self.body, group.layout, *sizes, dtype, drops, self.wanted, padded)
        return passes_for(signature, ctx.backend, ctx.device)

    def note(self, sequences: int, tokens: int) -> None:
        """A padded batch of this size has been run, so that `run_ahead` can take the next."""
        if not self.wanted:
            forecast_for(self.body, sequences).note(tokens)

    def run(self, x: Tensor, offsets: Tensor | None, index: Packing | None, key: Any) -> Sequence[Tensor]:
        """The body's outputs. Without an index, `x` is packed by `offsets`, or else all real.

        With one it is padded, unless it is the lookups of a body with embeddings.
        """
        inputs = (
            (x, offsets, None, None)
            if index is None
            else (x, index.offsets, index.to_packed, index.to_padded)
        )
        node = _Node(self, index and index.tokens)
        return self.bridge.apply(node, (*inputs, *self.parameters) if self.wanted else inputs, key)


def _matrix(ctx: Context, x: Buffer, dtype: str) -> Buffer:
    return as_matrix(ops.convert(ctx, x, dtype))


def key_source(key: int | Buffer) -> RowSource:
    if isinstance(key, int):
        return RowSource(None, fill=key % 2**64)
    if key.size != 1 or key.dtype != "int64":
        raise ValueError("a dropout key must be an int or one int64")
    return RowSource(Buffer(key.pointer, (1, 1), key.dtype, key.owner, key.device))


def copy_out(
    ctx: Context,
    block: Buffer,
    parts: Sequence[Part],
    tokens: tuple[int, ...],
    to_padded: Buffer | None,
    body: Body,
) -> list[Buffer]:
    """New tensors. In those that have a row for each token, the rows take the shape `tokens`."""
    sources, outs, count = [], [], body.row_outputs
    for at, part in enumerate(parts):
        sources.append(RowSource(part.within(block), to_padded if at < count else None))
        outs.append(ctx.empty((*tokens, part.shape[1]) if at < count else part.shape, part.dtype))
    ops.copy_rows(ctx, sources, list(map(as_matrix, outs)))
    return outs


class _Node(Operation):
    """(x, offsets, to_packed, to_padded, *parameters) -> the body's outputs. One serves a single call."""

    parameters_from = 4
    takes_absent_gradients = True

    _passes: Passes
    _token_shape: tuple[int, ...]

    def __init__(self, replay: Replay, tokens: int | None) -> None:
        # Without the parameters, which the framework may want to free or move before backward.
        self._replay, self._tokens = replay._replace(parameters=()), tokens
        self.results = self.differentiable = replay.body.row_outputs + bool(replay.body.pooler)

    def inputs_to_save(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return None, None, *inputs[2:]

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, replay, (x, offsets, to_packed, to_padded) = call.ctx, self._replay, inputs
        self._token_shape, source = to_padded.shape if to_padded else x.shape[:-1], _matrix(ctx, x, x.dtype)
        if self._tokens is None:
            offsets, rows = packing.plan(call, x.shape[:-1], offsets).offsets(), bucket(source.shape[0])
        else:
            rows = bucket(self._tokens) if replay.wanted else capacity(self._tokens)
        self._passes = replay.passes(call, rows, offsets.size - 1, x.shape[-1], x.dtype, bool(to_padded))
        forward = self._passes.forward(ctx)
        copies = [
            (RowSource(source, None if replay.body.embeddings else to_packed), forward.inputs.rows),
            (RowSource(offsets.reshape(offsets.size, 1)), forward.inputs.offsets),
        ]
        if call.key is not None:
            copies.append((key_source(call.key), forward.inputs.key))
        if to_packed and replay.body.needs_origins:
            copies.append((RowSource(to_packed.reshape(to_packed.size, 1)), forward.inputs.origins))

        def run_in(block: Buffer) -> list[Buffer]:
            assert ctx.queue is not None
            ops.copy_rows(ctx, [rows for rows, _ in copies], [part.within(block) for _, part in copies])
            forward.script.replay(ctx.queue, replay.group.addresses, (block.pointer,))
            return copy_out(ctx, block, forward.outputs, self._token_shape, to_padded, replay.body)

        if call.save:
            saved = rounded_block(ctx, forward.size)
            return *run_in(saved), saved
        with Workspace.of(ctx).lend(ctx, forward.size) as block:
            return run_in(block)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, body, (_, _, to_packed, to_padded, group) = call.ctx, self._replay.body, inputs
        if group is None or group.layout.items != self._replay.group.layout.items:
            raise RuntimeError("a parameter's shape, dtype or strides changed between forward and backward")
        assert ctx.queue is not None
        backward = self._passes.backward(ctx, tuple(x is not None for x in d_results))
        given = [(x, to_packed if at < body.row_outputs else None) for at, x in enumerate(d_results) if x]
        sources = [
            RowSource(_matrix(ctx, x, part.dtype), index)
            for (x, index), part in zip(given, backward.d_outputs, strict=True)
        ]
        # Paddle 2 crashes on viewing a block as a wider dtype.
        gradients, d_x = ctx.empty((backward.gradients_size // 4,), "float32"), None
        with Workspace.of(ctx).lend(ctx, backward.size) as block:
            ops.copy_rows(ctx, sources, [part.within(block) for part in backward.d_outputs])
            blocks = saved[0].pointer, block.pointer, gradients.pointer
            backward.script.replay(ctx.queue, group.addresses, blocks)
            if backward.d_input:
                (d_x,) = copy_out(ctx, block, [backward.d_input], self._token_shape, to_padded, body)
        return d_x, None, None, None, Parts(gradients, backward.gradients)
