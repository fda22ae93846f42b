"""Large half-precision products off Hopper, by cuBLASLt, which has a tuned kernel for every card.

The library orders its sums by a problem's layout. So a weight is first brought to one layout, which keeps
PyTorch's [out, in] and Paddle's [in, out] bitwise equal.
"""

from __future__ import annotations

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.gemm import cublas
from bert_parity.kernels.cuda.launch.arguments import ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import INT, POINTER, struct
from bert_parity.kernels.cuda.rows.reduce import add_partials, partials_for

MOST_OWN_ROWS = 4096
"""Up to here our own products serve. They need fewer launches, and spare rows change none of their bits."""

_PARAMETERS = struct("Parameters", source=POINTER, out=POINTER, rows=INT, columns=INT)
_THREADS, _TRANSPOSED_TILE, _SUMMED_ROWS = 256, 64, 128


def _kernel(entry: str, dtype: str) -> Kernel:
    return Kernel(program("library", _PARAMETERS, **element_macros(dtype, aligned=True)), entry, _THREADS)


def serves(queue: Queue, rows: int, dtypes: tuple[str, ...], aligned: bool, *kernels: Kernel) -> bool:
    """Whether it takes a product of this many rows, where `dtypes` are the operands' and any other result's.

    `kernels` are those of either way. All are loaded at once, so that no later batch has to compile one.
    """
    if not aligned or dtypes[0] == "float32" or not {*dtypes} <= {dtypes[0], "float32"}:
        return False
    queue.prepare(*kernels, *(_kernel("transpose", dtype) for dtype in dtypes))
    return rows > MOST_OWN_ROWS and cublas.is_installed()


def _launch(queue: Queue, entry: str, blocks: int, source: Buffer, out: Buffer) -> None:
    rows, columns = source.shape
    parameters = _PARAMETERS(source=source.pointer, out=out.pointer, rows=rows, columns=columns)
    queue.launch(_kernel(entry, source.dtype), blocks, parameters)


def _transpose(queue: Queue, source: Buffer, out: Buffer) -> Buffer:
    down, across = (ceil_div(size, _TRANSPOSED_TILE) for size in source.shape)
    _launch(queue, "transpose", down * across, source, out)
    return out


def product(
    queue: Queue,
    a: Buffer,
    b: Buffer,
    transpose_b: bool,
    bias: Buffer | None,
    addend: Buffer | None,
    out: Buffer,
) -> None:
    if not transpose_b:
        b = _transpose(queue, b, queue.empty(b.shape[::-1], b.dtype))
    cublas.multiply(queue, a, b, out, transpose_b=True, bias=bias, addend=addend)


def weight_gradient(
    queue: Queue, d_out: Buffer, x: Buffer, transposed: bool, d_weight: Buffer, d_bias: Buffer
) -> None:
    rows, outputs = d_out.shape
    partials = partials_for(queue, d_bias, ceil_div(rows, _SUMMED_ROWS))
    _launch(queue, "sum_columns", partials.shape[0] * ceil_div(outputs, _THREADS), d_out, partials)
    add_partials(queue, (partials, d_bias))
    found = queue.empty(d_weight.shape[::-1], d_weight.dtype) if transposed else d_weight
    cublas.multiply(queue, d_out, x, found, transpose_a=True)
    if transposed:
        _transpose(queue, found, d_weight)
