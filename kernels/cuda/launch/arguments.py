"""The arguments and macros that several kernels take: those of the shared headers in device/."""

from __future__ import annotations

import functools
from ctypes import Structure

from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.dropout import Dropout, keep_scale, threshold
from bert_parity.kernels.core.epilogue import ACTIVATIONS, Epilogue
from bert_parity.kernels.core.float8 import Float8Rows
from bert_parity.kernels.cuda.launch.structs import FLOAT, INT, POINTER, U32, U64, fields_of, struct

CHUNK = 8
DTYPE_CODES = {name: code for code, name in enumerate(NUMPY_DTYPES)}

DROPOUT = struct(
    "Dropout",
    key_pointer=POINTER,
    key=U64,
    coordinates=POINTER,
    site=U32,
    threshold=U32,
    scale=FLOAT,
    keep_rate=FLOAT,
    threshold_planes=U32 * 8,
)
FLOAT8_ROWS = struct("Float8Rows", values=POINTER, scales=POINTER)
EPILOGUE = struct(
    "Epilogue",
    **fields_of(POINTER, "out", "preactivation", "residual"),
    dropout=DROPOUT,
    rows=INT,
    columns=INT,
    turns=POINTER,
    rotated_columns=INT,
    **fields_of(POINTER, "input_scales", "weight_facts"),
    float8=FLOAT8_ROWS,
)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer.pointer


def element_macros(dtype: str, aligned: bool) -> dict[str, int]:
    return {"DTYPE": DTYPE_CODES[dtype], "ALIGNED": aligned}


@functools.lru_cache(maxsize=256)
def _keyless_dropout(probability: float) -> Structure:
    limit = threshold(probability)
    planes = tuple(0 if limit >> bit & 1 else 0xFFFFFFFF for bit in range(8))
    return DROPOUT(
        threshold=limit, scale=keep_scale(probability), keep_rate=1 - limit / 256, threshold_planes=planes
    )


def pack_dropout(dropout: Dropout | None) -> Structure:
    if dropout is None:
        return _keyless_dropout(0.0)
    packed = DROPOUT.from_buffer_copy(_keyless_dropout(dropout.probability))
    if isinstance(dropout.key, int):
        packed.key = dropout.key % 2**64
    else:
        packed.key_pointer = dropout.key.pointer
    packed.coordinates = dropout.sequences.coordinates_pointer if dropout.sequences else 0
    packed.site = dropout.site
    return packed


def pack_float8(rows: Float8Rows | None) -> Structure:
    return FLOAT8_ROWS(rows.values.pointer, rows.scales.pointer) if rows else FLOAT8_ROWS()


def pack_epilogue(epilogue: Epilogue, out: Buffer, preactivation: Buffer | None = None) -> Structure:
    return EPILOGUE(
        out=out.pointer,
        preactivation=address(epilogue.derivative_at or preactivation),
        residual=address(epilogue.residual),
        dropout=pack_dropout(epilogue.dropout),
        rows=out.shape[0],
        columns=out.shape[1] // 2 if epilogue.gated and epilogue.derivative_at else out.shape[1],
        turns=address(epilogue.rotation.turns if epilogue.rotation else None),
        rotated_columns=epilogue.rotated_columns,
    )


def epilogue_macros(epilogue: Epilogue) -> dict[str, int]:
    activation = epilogue.activation
    return {
        "ACTIVATION": ACTIVATIONS.index(activation) + 1 if activation else 0,
        "DERIVATIVE": epilogue.derivative_at is not None,
        "DROPOUT": bool(epilogue.dropout),
        "ALL_STEPS": bool(activation and (epilogue.dropout or epilogue.residual)),
        "GATED": epilogue.gated,
        "ROTARY": epilogue.rotation.head_size if epilogue.rotation else 0,
        "FLOAT8": False,
    }
