"""Products whose epilogue joins pairs of columns: a rotation, or a gate.

Hopper's product runs either itself. Elsewhere a plain product is followed by rotary.cu or gate.cu.
"""

from __future__ import annotations

from bert_parity.kernels.core.buffer import Buffer, Heads
from bert_parity.kernels.core.epilogue import Epilogue
from bert_parity.kernels.cuda.gemm import linear, product_hopper
from bert_parity.kernels.cuda.launch.arguments import (
    CHUNK,
    ceil_div,
    element_macros,
    epilogue_macros,
    pack_epilogue,
)
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import INT, POINTER, fields_of, struct
from bert_parity.kernels.cuda.rows.rotary import rotate

_GATE = struct("Parameters", **fields_of(POINTER, "preactivation", "d_gated", "out"), rows=INT, columns=INT)
_HEAD_SIZES_IN_A_TILE = (16, 32, 64)  # Their halves are whole chunks, and they divide every tile's width.


def gate(queue: Queue, products: Buffer, epilogue: Epilogue, *, out: Buffer) -> None:
    preactivation = epilogue.derivative_at or products
    rows, columns = out.shape[0], preactivation.shape[1] // 2
    macros = element_macros(out.dtype, columns % CHUNK == 0) | epilogue_macros(epilogue)
    kernel = Kernel(program("gate", _GATE, **macros), "gate", 256)
    parameters = _GATE(preactivation.pointer, products.pointer, out.pointer, rows, columns)
    queue.launch(kernel, ceil_div(rows * ceil_div(columns, CHUNK), kernel.threads), parameters)


def product(
    queue: Queue,
    a: Buffer,
    b: Buffer,
    transpose_b: bool,
    bias: Buffer | None,
    epilogue: Epilogue,
    *,
    out: Buffer,
    preactivation: Buffer | None,
) -> None:
    (rows, depth), rotation = a.shape, epilogue.rotation
    if rows == 0:
        return
    packed = pack_epilogue(epilogue, out, preactivation)
    aligned = packed.columns % CHUNK == depth % CHUNK == 0
    fits = rotation is None or rotation.head_size in _HEAD_SIZES_IN_A_TILE
    if fits and linear.runs_on_hopper(queue, a.dtype, aligned):
        macros = {"B_DEPTH_MAJOR": transpose_b} | element_macros(a.dtype, aligned) | epilogue_macros(epilogue)
        product_hopper.launch(queue, macros, a, b, bias, packed)
        return
    products = out if rotation else preactivation or queue.empty((rows, b.shape[not transpose_b]), a.dtype)
    linear.product(queue, a, b, transpose_b, bias, Epilogue(), out=products, preactivation=None)
    if rotation:
        size = rotation.head_size
        rotate(queue, Heads(out, epilogue.rotated_columns // size, size, 0, size), rotation)
    else:
        gate(queue, products, epilogue, out=out)
