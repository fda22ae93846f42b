"""Launches weight_gradient_hopper.cu or weight_gradient_portable.cu."""

from __future__ import annotations

import functools
import struct

from bert_parity.kernels.buffer import Buffer
from bert_parity.kernels.cuda import linear
from bert_parity.kernels.cuda.arguments import CHUNK, DTYPE_CODES, ceil_div, element_macros
from bert_parity.kernels.cuda.compiler import program
from bert_parity.kernels.cuda.reduce import add_partials, partials_for
from bert_parity.kernels.cuda.runtime import Kernel, Queue
from bert_parity.kernels.cuda.tensor_map import BOX, BOX_BYTES, matrix_map

_RESULT = struct.Struct("=2Qq7i4x")
_OPERANDS = struct.Struct("=2Q")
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


def weight_gradient(
    queue: Queue, d_out: Buffer, x: Buffer, transposed: bool, *, d_weight: Buffer, d_bias: Buffer
) -> None:
    (tokens, outputs), inputs = d_out.shape, x.shape[1]
    aligned = outputs % CHUNK == inputs % CHUNK == 0
    hopper = linear.runs_on_hopper(queue, x.dtype, aligned)
    tile = _HOPPER_TILE if hopper else linear.PORTABLE_TILE
    tiles = ceil_div(outputs, tile) * ceil_div(inputs, tile)
    workers = queue.card.processors // 2 if hopper else queue.card.processors * 2
    splits = _splits(tiles, tokens, workers)

    sums = d_weight if splits == 1 else partials_for(queue, d_weight, splits)
    bias_sums = partials_for(queue, d_bias, splits * (ceil_div(inputs, tile) if hopper else 1))
    strides = sums.shape[1], bias_sums.shape[1]
    sizes = outputs, inputs, tokens, splits
    result = _RESULT.pack(
        sums.pointer, bias_sums.pointer, *strides, DTYPE_CODES[sums.dtype], transposed, *sizes
    )
    macros = element_macros(x.dtype, aligned)
    if not hopper:
        source, shared = program("weight_gradient_portable", **macros), linear.portable_shared_bytes(x.dtype)
        kernel = Kernel(source, "weight_gradient", linear.PORTABLE_THREADS, shared)
        queue.launch(kernel, tiles * splits, result + _OPERANDS.pack(d_out.pointer, x.pointer))
    elif splits:
        kernel = Kernel(program("weight_gradient_hopper", **macros), "weight_gradient", 352, _HOPPER_SHARED)
        maps = matrix_map(queue, d_out) + matrix_map(queue, x)
        queue.launch(kernel, 2 * min(tiles * splits, workers), maps + result)
    add_partials(queue, (bias_sums, d_bias), *([] if splits == 1 else [(sums, d_weight)]))
