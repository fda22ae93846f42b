"""One matrix product by cuBLASLt, as a launch that a script or a CUDA graph can repeat.

CuPy has no binding for it. Its matrices are column-major, so each of ours is handed over as its transpose.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import warnings
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch import libraries
from bert_parity.kernels.cuda.launch.arguments import address
from bert_parity.kernels.cuda.launch.runtime import Launch, Queue, current_device
from bert_parity.kernels.cuda.launch.structs import I64, INT, POINTER, U32, U64, fields_of, struct

# From cublasLt.h and library_types.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_IN_FLOAT32 = 68
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_ADD_BIAS = 4
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _LEAST_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_COMPUTE_TYPE = 2  # The scheme that uses no atomics and rounds once.
_HEURISTIC_RESULT = U64 * 12  # It starts with the algorithm.

_WORKSPACE_BYTES = 2**25
_ALIGNMENT = 16

_PROBLEM = struct(
    "Problem",
    **fields_of(INT, "rows", "columns", "depth", "transpose_a", "transpose_b"),
    **fields_of(INT, "dtype", "out_dtype", "has_bias"),
)
_PARAMETERS = struct(
    "Parameters", problem=_PROBLEM, **fields_of(POINTER, "a", "b", "bias", "addend", "out", "workspace")
)
_launching = threading.Lock()  # A plan's description holds the bias of the call in hand.


def _call(function: str, *arguments: Any) -> None:
    libraries.call("cublasLt", f"cublasLt{function}", *arguments)


@functools.cache
def is_installed() -> bool:
    try:
        libraries.load("cublasLt")
    except RuntimeError:
        warnings.warn(
            "cuBLASLt is not installed, so large batches use bert-parity's slower products on this card; "
            "install bert-parity[cuda12] or bert-parity[cuda13]",
            stacklevel=1,
        )
        return False
    return True


class _Object:
    """One of the library's opaque objects, which it makes and destroys by the name of their `kind`."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        self._destroy = getattr(libraries.load("cublasLt"), f"cublasLt{kind}Destroy")
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def __del__(self) -> None:
        self._destroy(self)


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


def _layout(dtype: int, rows: int, columns: int, transposed: bool = False) -> _Object:
    if transposed:
        rows, columns = columns, rows
    return _Object("MatrixLayout", dtype, U64(columns), U64(rows), I64(columns))


class _Plan:
    """A problem's descriptions, and the library's first choice for it. That is by rule, not by timing."""

    def __init__(self, packed: bytes, device: int) -> None:
        problem = _PROBLEM.from_buffer_copy(packed)
        self.description = _Object("MatmulDesc", _COMPUTE_IN_FLOAT32, _DATA_TYPES["float32"])
        self.description.set(_TRANSPOSE_A, INT(problem.transpose_b))
        self.description.set(_TRANSPOSE_B, INT(problem.transpose_a))
        if problem.has_bias:
            self.description.set(_EPILOGUE, U32(_ADD_BIAS))
            self.description.set(_BIAS_POINTER, POINTER(_ALIGNMENT))  # The choice reads only its alignment.
        self.a = _layout(problem.dtype, problem.rows, problem.depth, problem.transpose_a)
        self.b = _layout(problem.dtype, problem.depth, problem.columns, problem.transpose_b)
        self.out = _layout(problem.out_dtype, problem.rows, problem.columns)

        preference = _Object("MatmulPreference")
        preference.set(_MOST_WORKSPACE, U64(_WORKSPACE_BYTES))
        preference.set(_REDUCTION_SCHEMES, U32(_REDUCE_IN_COMPUTE_TYPE))
        for operand in _LEAST_ALIGNMENTS:
            preference.set(operand, U32(_ALIGNMENT))
        self.algorithm, found = _HEURISTIC_RESULT(), INT()
        described = self.description, self.b, self.a, self.out, self.out
        _call(
            "MatmulAlgoGetHeuristic", _handle(device), *described, preference, 1, self.algorithm, byref(found)
        )
        if not found.value:
            raise RuntimeError(
                f"cuBLASLt has no {problem.rows} x {problem.columns} x {problem.depth} product"
            )


_plan = functools.lru_cache(maxsize=1024)(_Plan)


def _launch(_blocks: int, parameters: bytes, stream: int) -> None:
    given, device = _PARAMETERS.from_buffer_copy(parameters), current_device()
    with _launching:
        plan, out = _plan(bytes(given.problem), device), c_void_p(given.out)
        if given.bias:
            plan.description.set(_BIAS_POINTER, POINTER(given.bias))
        product = byref(c_float(1)), c_void_p(given.b), plan.b, c_void_p(given.a), plan.a
        addend = byref(c_float(bool(given.addend))), c_void_p(given.addend or given.out), plan.out
        workspace = c_void_p(given.workspace), c_size_t(_WORKSPACE_BYTES)
        operands = *product, *addend, out, plan.out
        _call(
            "Matmul",
            _handle(device),
            plan.description,
            *operands,
            plan.algorithm,
            *workspace,
            c_void_p(stream),
        )


def multiply(
    queue: Queue,
    a: Buffer,
    b: Buffer,
    out: Buffer,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: Buffer | None = None,
    addend: Buffer | None = None,
) -> None:
    """`out = a @ b + bias + addend`, summed in float32. `out` has the operands' dtype or float32."""
    problem = _PROBLEM(
        rows=out.shape[0],
        columns=out.shape[1],
        depth=a.shape[0 if transpose_a else 1],
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        dtype=_DATA_TYPES[a.dtype],
        out_dtype=_DATA_TYPES[out.dtype],
        has_bias=bias is not None,
    )
    workspace = queue.empty((_WORKSPACE_BYTES,), "uint8")
    buffers = {"a": a, "b": b, "bias": bias, "addend": addend, "out": out, "workspace": workspace}
    parameters = _PARAMETERS(problem=problem, **{name: address(x) for name, x in buffers.items()})
    queue.launch_all([Launch(_launch, 1, bytes(parameters))])
