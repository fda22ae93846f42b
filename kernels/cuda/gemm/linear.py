"""Launches the products with an epilogue, and elementwise.cu."""

from __future__ import annotations

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.epilogue import Epilogue
from bert_parity.kernels.core.float8 import BESIDE_FLOAT8, Float8Matrix, Float8Rows
from bert_parity.kernels.cuda.gemm import library, product_hopper
from bert_parity.kernels.cuda.launch.arguments import (
    CHUNK,
    EPILOGUE,
    address,
    ceil_div,
    element_macros,
    epilogue_macros,
    pack_epilogue,
    pack_float8,
)
from bert_parity.kernels.cuda.launch.compiler import Program, program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    INT,
    POINTER,
    struct,
)

PORTABLE_TILE = 128

_PORTABLE = struct("Parameters", epilogue=EPILOGUE, a=POINTER, b=POINTER, bias=POINTER, depth=INT)
_ELEMENTWISE = struct("Parameters", epilogue=EPILOGUE, x=POINTER)


def portable_kernel(source: Program, entry: str, dtype: str) -> Kernel:
    """The block of device/portable_gemm.cuh, and its stages at their larger padding."""
    threads, stages, itemsize = (256, 2, 4) if dtype == "float32" else (128, 3, 2)
    return Kernel(source, entry, threads, stages * 2 * PORTABLE_TILE * (32 * itemsize + 16))


def runs_on_hopper(queue: Queue, dtype: str, aligned: bool) -> bool:
    return queue.hopper and aligned and dtype != "float32"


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
    (rows, columns), depth = out.shape, a.shape[1]
    if rows == 0:
        return
    aligned = columns % CHUNK == depth % CHUNK == 0
    macros = {"B_DEPTH_MAJOR": transpose_b} | element_macros(a.dtype, aligned) | epilogue_macros(epilogue)
    packed = pack_epilogue(epilogue, out, preactivation)
    if runs_on_hopper(queue, a.dtype, aligned):
        product_hopper.launch(queue, macros, a, b, bias, packed)
        return
    kernel = portable_kernel(program("product_portable", _PORTABLE, **macros), "product", a.dtype)
    # The library adds a residual itself. Any other step takes a second pass over the result.
    later = [_elementwise_kernel(out, epilogue)] if epilogue.activation or epilogue.dropout else []
    if library.serves(queue, rows, (a.dtype,), aligned, kernel, *later):
        sums = preactivation or out
        library.product(queue, a, b, transpose_b, bias, None if later else epilogue.residual, sums)
        if later:
            elementwise(queue, sums, epilogue, out=out)
        return
    parameters = _PORTABLE(epilogue=packed, a=a.pointer, b=b.pointer, bias=address(bias), depth=depth)
    queue.launch(kernel, ceil_div(rows, PORTABLE_TILE) * ceil_div(columns, PORTABLE_TILE), parameters)


def _in_pairs(x: Buffer) -> Buffer:
    return Buffer(x.pointer, (x.shape[0], x.shape[1] // 2), "int16", x.owner, x.device)


def float8_product(
    queue: Queue,
    a: Float8Rows,
    b: Float8Matrix,
    bias: Buffer | None,
    epilogue: Epilogue,
    *,
    out: Buffer | None,
    preactivation: Buffer | None,
    float8: Float8Rows | None,
) -> None:
    shaped = float8.values if float8 else out
    if shaped is None or shaped.size == 0:
        return
    packed = pack_epilogue(epilogue, shaped, preactivation)
    packed.out, packed.float8 = address(out), pack_float8(float8)
    packed.input_scales, packed.weight_facts = a.scales.pointer, b.facts.pointer
    macros = element_macros(BESIDE_FLOAT8, aligned=True) | epilogue_macros(epilogue)
    macros |= {"B_DEPTH_MAJOR": True, "FLOAT8": True}
    product_hopper.launch(queue, macros, _in_pairs(a.values), _in_pairs(b.values), bias, packed)


def _elementwise_kernel(out: Buffer, epilogue: Epilogue) -> Kernel:
    macros = element_macros(out.dtype, out.shape[1] % CHUNK == 0) | epilogue_macros(epilogue)
    return Kernel(program("elementwise", _ELEMENTWISE, **macros), "elementwise", 256)


def elementwise(queue: Queue, x: Buffer, epilogue: Epilogue, *, out: Buffer) -> None:
    (rows, columns), kernel = out.shape, _elementwise_kernel(out, epilogue)
    warps = ceil_div(rows, 2) * ceil_div(columns, 32 * CHUNK)
    blocks = ceil_div(32 * warps, kernel.threads)
    queue.launch(kernel, blocks, _ELEMENTWISE(epilogue=pack_epilogue(epilogue, out), x=x.pointer))
