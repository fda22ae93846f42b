"""Launches weight_gradient_hopper.cu or weight_gradient_portable.cu."""

from __future__ import annotations

import functools
from ctypes import Structure
from typing import NamedTuple

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import bucket
from bert_parity.kernels.cuda.gemm import library, linear
from bert_parity.kernels.cuda.launch.arguments import CHUNK, DTYPE_CODES, ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    I64,
    INT,
    POINTER,
    fields_of,
    struct,
)
from bert_parity.kernels.cuda.launch.tensor_map import BOX, BOX_BYTES, TENSOR_MAP, matrix_map
from bert_parity.kernels.cuda.rows.reduce import add_partials, partials_for

_RESULT = struct(
    "WeightGradient",
    weight=POINTER,
    bias=POINTER,
    split_stride=I64,
    **fields_of(INT, "bias_stride", "dtype", "transposed", "outputs", "inputs", "tokens", "splits"),
)
_PORTABLE = struct("Parameters", result=_RESULT, d_out=POINTER, x=POINTER, rows=INT)
_HOPPER = struct("Parameters", maps=TENSOR_MAP * 2 * 2, results=_RESULT * 2, first_tiles=INT, tiles=INT)
_HOPPER_TILE = 256  # of a cluster
_HOPPER_SHARED = 4 * 6 * BOX_BYTES + 128
_MAX_SPLITS = 16
_SPLIT_STEPS = 12  # writing a tile's partial sums and reading them back takes as long as this many steps


@functools.lru_cache(maxsize=4096)
def _splits(tiles: int, tokens: int, workers: int) -> int:
    """Into how many runs to cut the tokens, so that few tiles still fill the card."""
    steps = ceil_div(tokens, BOX)

    def time(splits: int) -> int:
        return ceil_div(tiles * splits, workers) * (ceil_div(steps, splits) + (splits > 1) * _SPLIT_STEPS)

    return min(range(1, min(steps, _MAX_SPLITS) + 1), key=time, default=0)


class _Layer(NamedTuple):
    d_out: Buffer
    x: Buffer
    transposed: bool
    d_weight: Buffer
    d_bias: Buffer

    @property
    def aligned(self) -> bool:
        return self.d_out.shape[1] % CHUNK == self.x.shape[1] % CHUNK == 0

    @property
    def tokens(self) -> int:
        """How many the sums run over. Those past the operands' end count as zeros."""
        return bucket(self.x.shape[0])

    def tiles(self, size: int) -> int:
        return ceil_div(self.d_out.shape[1], size) * ceil_div(self.x.shape[1], size)

    def pack(
        self, queue: Queue, splits: int, bias_shares: int, sums: list[tuple[Buffer, Buffer]]
    ) -> Structure:
        """The struct of device/weight_gradient.cuh. What is left to add up is appended to `sums`."""
        weight, bias = self.d_weight, partials_for(queue, self.d_bias, splits * bias_shares)
        sums.append((bias, self.d_bias))
        if splits != 1:
            weight = partials_for(queue, self.d_weight, splits)
            sums.append((weight, self.d_weight))
        return _RESULT(
            weight=weight.pointer,
            bias=bias.pointer,
            split_stride=weight.shape[1],
            bias_stride=bias.shape[1],
            dtype=DTYPE_CODES[weight.dtype],
            transposed=self.transposed,
            outputs=self.d_out.shape[1],
            inputs=self.x.shape[1],
            tokens=self.tokens,
            splits=splits,
        )


def _launch_portable(queue: Queue, layer: _Layer) -> None:
    tiles, dtype = layer.tiles(linear.PORTABLE_TILE), layer.x.dtype
    splits = _splits(tiles, layer.tokens, 2 * queue.card.processors)
    source = program("weight_gradient_portable", _PORTABLE, **element_macros(dtype, layer.aligned))
    kernel = linear.portable_kernel(source, "weight_gradient", dtype)
    if library.serves(queue, layer.x.shape[0], (dtype, layer.d_weight.dtype), layer.aligned, kernel):
        library.weight_gradient(queue, *layer)
        return
    sums: list[tuple[Buffer, Buffer]] = []
    shares = ceil_div(layer.x.shape[1], linear.PORTABLE_TILE)
    result = layer.pack(queue, splits, shares, sums)
    queue.launch(
        kernel,
        tiles * splits,
        _PORTABLE(result=result, d_out=layer.d_out.pointer, x=layer.x.pointer, rows=layer.x.shape[0]),
    )
    add_partials(queue, *sums)


def _launch_hopper(queue: Queue, layers: list[_Layer]) -> None:
    tiles, clusters = [layer.tiles(_HOPPER_TILE) for layer in layers], queue.card.processors // 2
    splits = _splits(sum(tiles), layers[0].tokens, clusters)
    sums: list[tuple[Buffer, Buffer]] = []
    results = [layer.pack(queue, splits, ceil_div(layer.x.shape[1], _HOPPER_TILE), sums) for layer in layers]
    if splits:
        maps = tuple((matrix_map(queue, layer.d_out), matrix_map(queue, layer.x)) for layer in layers)
        parameters = _HOPPER(maps=maps, results=tuple(results), first_tiles=tiles[0], tiles=sum(tiles))
        source = program("weight_gradient_hopper", _HOPPER, **element_macros(layers[0].x.dtype, aligned=True))
        kernel = Kernel(source, "weight_gradient", 352, _HOPPER_SHARED, starts_early=True)
        # Equal waves keep the tiles that share operands in step, and so those operands in the L2 cache.
        items = sum(tiles) * splits
        queue.launch(kernel, 2 * ceil_div(items, ceil_div(items, clusters)), parameters)
    add_partials(queue, *sums)


def weight_gradients(
    queue: Queue,
    operands: tuple[tuple[Buffer, Buffer, bool], ...],
    *,
    gradients: tuple[tuple[Buffer, Buffer], ...],
) -> None:
    layers = [_Layer(*inputs, *outputs) for inputs, outputs in zip(operands, gradients, strict=True)]
    if all(linear.runs_on_hopper(queue, layer.x.dtype, layer.aligned) for layer in layers):
        for first in range(0, len(layers), 2):
            _launch_hopper(queue, layers[first : first + 2])
    else:
        for layer in layers:
            _launch_portable(queue, layer)
