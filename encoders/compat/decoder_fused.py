"""The decoder on the shared kernels, one step at a time.

The self cache that a step returns is a view of the first steps of a larger array, so the next step writes in
place. The layers read their input and the position from buffers that never move, which lets one CUDA graph
serve all steps.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from bert_parity.encoders.compat.decoder_weights import EPS, NAMES, DecoderLayer
from bert_parity.encoders.core.operation import Tensor, as_rows
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import narrow, select, strides_of
from bert_parity.kernels.ops.checks import require_device, require_float
from bert_parity.kernels.ops.decoding import MAX_HEAD_SIZE
from bert_parity.kernels.replay import graph_stream, repeat

_LEAST_CAPACITY = 32
_HELD_BUFFERS = 64

# By a returned cache's id: the array behind it, for as long as nothing has been written after its last step.
_spare_room: dict[int, tuple[weakref.ref[Any], Buffer]] = {}


class FusedDecoder:
    """A framework's subclass says how to reach its tensors."""

    buffer_of: ClassVar[Callable[[Tensor], Buffer]]
    tensor_of: ClassVar[Callable[[Buffer], Tensor]]
    context_on: ClassVar[Callable[[int | None], Context]]

    def first_steps(self, storage: Tensor, count: int) -> Tensor:
        """A view of `storage[:, :, :count]`."""
        raise NotImplementedError

    def __init__(self, layers: Sequence[Sequence[Tensor]], heads: int, is_fp16: bool) -> None:
        self._arguments = [[tensor.detach() for tensor in layer] for layer in layers], heads, is_fp16
        self._weights = [[type(self).buffer_of(tensor) for tensor in layer] for layer in self._arguments[0]]
        first = self._weights[0][0]
        self._heads, self._width, self._dtype, self._device = heads, first.shape[0], first.dtype, first.device
        self._check_weights(is_fp16)

        ctx, width = type(self).context_on(self._device), self._width
        self._kernels = [ctx.empty((width, 3 * width), self._dtype) for _ in layers]
        self._biases = [ctx.empty((3 * width,), self._dtype) for _ in layers]
        self._join_projections(ctx)
        self._held: dict[tuple[Any, ...], Buffer] = {}
        self._identity = object()  # stands for the weights' addresses in the search for a graph
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not inherit the original's addresses."""
        return type(self), self._arguments

    def step(
        self, inputs: Tensor, memory: Tensor, lengths: Tensor, self_cache: Tensor, mem_cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the longer self cache."""
        framework = type(self)
        buffers = [framework.buffer_of(tensor) for tensor in (inputs, memory, lengths, self_cache, mem_cache)]
        x, source, counts, past, remembered = buffers
        ctx = framework.context_on(self._device)
        self._check_step(ctx, *buffers)
        position = past.shape[2]
        with self._lock:
            if position == 0:
                repeat(ctx, self._begin, (self._identity, "begin"), (source, remembered), graphs=True)
            storage = self._storage(ctx, self_cache, past, remembered.shape[3])
            out = self._advance(ctx, x, position, (storage, remembered, counts), source.shape[1])
        longer = self.first_steps(storage.owner, position + 1)
        forget = functools.partial(_spare_room.pop, id(longer))
        _spare_room[id(longer)] = weakref.ref(longer, forget), storage
        return framework.tensor_of(out), longer

    def _storage(self, ctx: Context, cache: Tensor, past: Buffer, hint: int) -> Buffer:
        """An array that starts with the cache's steps, and has room for one more."""
        # The room is given out once: whoever continues from the same cache again gets a copy.
        _, storage = _spare_room.pop(id(cache), (None, None))
        layers, _, steps, batch, width = past.shape
        if storage and steps < storage.shape[2] and _leads(past, storage):
            return storage
        capacity = max(hint, _LEAST_CAPACITY)
        while capacity <= steps:
            capacity *= 2
        storage = ctx.empty((layers, 2, capacity, batch, width), self._dtype)
        if past.size:
            ops.copy_into(ctx, past, narrow(storage, 2, 0, steps))
        return storage

    def _advance(self, ctx: Context, x: Buffer, step: int, state: tuple[Buffer, ...], longest: int) -> Buffer:
        stream = graph_stream(ctx)

        def lasting(role: str, shape: tuple[int, ...], dtype: str) -> Buffer:
            if stream is None:
                return ctx.empty(shape, dtype)
            if (key := (stream, role, shape, dtype)) not in self._held:
                if len(self._held) >= _HELD_BUFFERS:
                    del self._held[next(iter(self._held))]
                self._held[key] = ctx.empty(shape, dtype)
            return self._held[key]

        rows, position = lasting("input", x.shape, x.dtype), lasting("position", (1,), "int32")
        ops.copy_into(ctx, x, rows)
        ops.set_position(ctx, position, step)
        inputs = rows, position, *state
        [result] = repeat(
            ctx,
            lambda ctx, given, _: [self._layers(ctx, given, longest)],
            (self._identity, longest),
            inputs,
            graphs=True,
            allocate=functools.partial(lasting, "replay"),
        )
        assert result is not None
        if stream is None:
            return result
        out = ctx.empty(x.shape, x.dtype)
        ops.copy_into(ctx, result, out)
        return out

    def _layers(self, ctx: Context, inputs: Sequence[Any], longest: int) -> Buffer:
        given, position, storage, remembered, counts = inputs
        x, heads = given.reshape(given.shape[0], self._width), self._heads
        remembered, counts = ops.convert(ctx, remembered, self._dtype), ops.convert(ctx, counts, "int32")

        def norm(x: Buffer, weights: Any) -> Buffer:
            return ops.layer_norm(ctx, x, weights.gain, weights.shift, EPS).out

        def dense(x: Buffer, kernel: Buffer, bias: Buffer, **epilogue: Any) -> Buffer:
            return ops.linear(ctx, x, kernel, bias, transposed=True, **epilogue)[0]

        for index in range(len(self._weights)):
            own, cross, ffn = self._layer(ctx, index)
            qkv = dense(norm(x, own), self._kernels[index], self._biases[index])
            context = ops.attend_to_steps(ctx, qkv, heads, storage, index, position)
            x = dense(context, own.out_kernel, own.out_bias, residual=x)

            query = dense(norm(x, cross), cross.query_kernel, cross.query_bias)
            context = ops.attend_to_memory(ctx, query, heads, remembered, index, counts, longest)
            x = dense(context, cross.out_kernel, cross.out_bias, residual=x)

            inner = dense(norm(x, ffn), ffn.in_kernel, ffn.in_bias, activation="relu")
            x = dense(inner, ffn.out_kernel, ffn.out_bias, residual=x)
        return x.reshape(*given.shape)

    def _begin(self, ctx: Context, inputs: Sequence[Any], key: Any) -> list[Buffer]:
        """What a first step does besides: it takes up changes to the weights, and fills the memory cache."""
        memory, cache = inputs
        self._join_projections(ctx)
        rows = as_rows(ctx, "memory", memory, self._dtype)
        for index in range(len(self._weights)):
            cross = self._layer(ctx, index).cross
            for part, weights in enumerate(
                ((cross.key_kernel, cross.key_bias), (cross.value_kernel, cross.value_bias))
            ):
                projected, _ = ops.linear(ctx, rows, *weights, transposed=True)
                target = narrow(select(cache, index, part), 1, 0, memory.shape[1])
                ops.copy_into(ctx, projected.reshape(*memory.shape), target)
        return []

    def _join_projections(self, ctx: Context) -> None:
        """Self-attention's query, key and value then take one product rather than three."""
        width = self._width
        for weights, kernel, bias in zip(self._weights, self._kernels, self._biases, strict=True):
            own = DecoderLayer.of(weights).own
            kernels = own.query_kernel, own.key_kernel, own.value_kernel
            for part, pair in enumerate(
                zip(kernels, (own.query_bias, own.key_bias, own.value_bias), strict=True)
            ):
                ops.copy_into(ctx, pair[0], narrow(kernel, 1, part * width, width))
                ops.copy_into(ctx, pair[1], narrow(bias, 0, part * width, width))

    def _layer(self, ctx: Context, index: int) -> DecoderLayer:
        return DecoderLayer.of([ops.convert(ctx, weight, self._dtype) for weight in self._weights[index]])

    def _check_weights(self, is_fp16: bool) -> None:
        require_float("weights.w[0][0]", self._dtype)
        if bool(is_fp16) != (self._dtype == "float16"):
            remedy = "call weights.to_half() first" if is_fp16 else "pass is_fp16=True"
            raise TypeError(f"is_fp16 is {is_fp16}, but the weights are {self._dtype}; {remedy}")
        if self._width // self._heads > MAX_HEAD_SIZE:
            raise ValueError(f"head_size is {self._width // self._heads}; the most is {MAX_HEAD_SIZE}")
        for index, layer in enumerate(self._weights):
            for name, weight in zip(NAMES, layer, strict=True):
                if (weight.dtype, weight.device) != (self._dtype, self._device):
                    raise ValueError(
                        f"layer {index}'s {name} differs from weights.w[0][0] in dtype or device"
                    )

    def _check_step(
        self, ctx: Context, x: Buffer, memory: Buffer, lengths: Buffer, past: Buffer, remembered: Buffer
    ) -> None:
        layers, width, batch = len(self._weights), self._width, x.shape[0] if x.shape else 0
        floats = (
            ("inputs", x, (batch, 1, width)),
            ("memory", memory, (batch, "length", width)),
            ("self_cache", past, (layers, 2, "steps", batch, width)),
            ("mem_cache", remembered, (layers, 2, batch, "max_seq_len", width)),
        )
        for name, buffer, shape in (*floats, ("memory_seq_lens", lengths, (batch,))):
            if not _fits(buffer.shape, shape):
                raise ValueError(
                    f"{name} has shape {list(buffer.shape)}, expected [{', '.join(map(str, shape))}]"
                )
            if buffer.size:
                require_device(ctx, name, buffer)
        for name, buffer, _ in floats:
            if buffer.dtype != self._dtype:
                raise TypeError(f"{name} is {buffer.dtype}, but the weights are {self._dtype}")
        if "int" not in lengths.dtype:
            raise TypeError(f"memory_seq_lens is {lengths.dtype}, expected integers")
        if memory.shape[1] > remembered.shape[3]:
            raise ValueError(
                f"memory has length {memory.shape[1]}, but mem_cache holds {remembered.shape[3]}"
            )


def _fits(shape: tuple[int, ...], pattern: tuple[int | str, ...]) -> bool:
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(
        size == wanted or isinstance(wanted, str) for size, wanted in pairs
    )


def _leads(past: Buffer, storage: Buffer) -> bool:
    """Whether a cache still is the view that it was returned as. Its owner may have re-pointed it."""
    steps = zip(past.shape, strides_of(past), strides_of(storage), strict=True)
    same_steps = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    sizes = [(*buffer.shape[:2], *buffer.shape[3:]) for buffer in (past, storage)]
    return past.pointer == storage.pointer and same_steps and sizes[0] == sizes[1]
