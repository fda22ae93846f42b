"""The bytes of the structs that several kernels take. Each format mirrors a struct in device/."""

from __future__ import annotations

import functools
import struct

from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.dropout import Dropout, keep_scale, threshold
from bert_parity.kernels.core.epilogue import ACTIVATIONS, Epilogue

CHUNK = 8
DTYPE_CODES = {name: code for code, name in enumerate(NUMPY_DTYPES)}

_DROPOUT_DRAW = struct.Struct("=3QI")
SITE_AFTER_KEY = {True: 3, False: 2}
"""64-bit words from a dropout key to its site, by whether the key is a pointer."""
_DROPOUT_RATE = struct.Struct("=I2f8I")
_EPILOGUE_POINTERS = struct.Struct("=3Q")
_EPILOGUE_SHAPE = struct.Struct("=2i")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer.pointer


def element_macros(dtype: str, aligned: bool) -> dict[str, int]:
    return {"DTYPE": DTYPE_CODES[dtype], "ALIGNED": aligned}


@functools.lru_cache(maxsize=256)
def _pack_rate(probability: float) -> bytes:
    limit = threshold(probability)
    planes = [0 if limit >> bit & 1 else 0xFFFFFFFF for bit in range(8)]
    return _DROPOUT_RATE.pack(limit, keep_scale(probability), 1 - limit / 256, *planes)


_NO_DROPOUT = _DROPOUT_DRAW.pack(0, 0, 0, 0) + _pack_rate(0.0)


def pack_dropout(dropout: Dropout | None) -> bytes:
    if dropout is None:
        return _NO_DROPOUT
    key = (0, dropout.key % 2**64) if isinstance(dropout.key, int) else (dropout.key.pointer, 0)
    coordinates = dropout.sequences.coordinates_pointer if dropout.sequences else 0
    return _DROPOUT_DRAW.pack(*key, coordinates, dropout.site) + _pack_rate(dropout.probability)


def pack_epilogue(epilogue: Epilogue, out: Buffer, preactivation: Buffer | None = None) -> bytes:
    pointers = out.pointer, address(epilogue.derivative_at or preactivation), address(epilogue.residual)
    return (
        _EPILOGUE_POINTERS.pack(*pointers) + pack_dropout(epilogue.dropout) + _EPILOGUE_SHAPE.pack(*out.shape)
    )


def epilogue_macros(epilogue: Epilogue) -> dict[str, int]:
    activation = epilogue.activation
    return {
        "ACTIVATION": ACTIVATIONS.index(activation) + 1 if activation else 0,
        "DERIVATIVE": epilogue.derivative_at is not None,
        "DROPOUT": bool(epilogue.dropout),
        "ALL_STEPS": bool(activation and (epilogue.dropout or epilogue.residual)),
    }
