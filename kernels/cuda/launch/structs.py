"""The Python side of the structs that kernels take.

Each is a `ctypes` structure with the C++ struct's name and field names. The compiler is handed an assertion
of every size and offset, so a kernel whose struct differs from its Python side does not compile.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

StructType = type[ctypes.Structure]

POINTER = U64 = ctypes.c_uint64
I64, INT, U32, FLOAT = ctypes.c_int64, ctypes.c_int32, ctypes.c_uint32, ctypes.c_float


def struct(name: str, **fields: Any) -> StructType:
    """An array field is written `INT * 4`. A field that is left out of an instance is zero."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


def fields_of(kind: Any, *names: str) -> dict[str, Any]:
    """Several fields of one type, for `struct`."""
    return dict.fromkeys(names, kind)


def _with_members(kind: Any) -> Iterator[Any]:
    while issubclass(kind, ctypes.Array):
        kind = kind._type_
    if issubclass(kind, ctypes.Structure):
        yield kind
        for field in kind._fields_:
            yield from _with_members(field[1])


def layout_assertions(structs: Iterable[StructType]) -> str:
    """C++ that compiles only if these structs, and those inside them, are laid out as in Python."""
    lines = []
    for kind in dict.fromkeys(member for outer in structs for member in _with_members(outer)):
        name, size = kind.__name__, ctypes.sizeof(kind)
        # A tensor map aligns its struct more widely than ctypes can, which only pads the end.
        claims = {"total size": f"sizeof({name}) == (({size} + alignof({name}) - 1) & -alignof({name}))"}
        for field, *_ in kind._fields_:
            place, offset = getattr(kind, field), f"__INTADDR__(&(({name}*)0)->{field})"
            claims[field] = f"{offset} == {place.offset} && sizeof({name}::{field}) == {place.size}"
        lines += [
            f'static_assert({claim}, "{name}\'s {what} differs in Python");' for what, claim in claims.items()
        ]
    return "\n".join(lines)
