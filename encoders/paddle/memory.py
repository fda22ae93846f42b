"""Lending Paddle's tensors, allocator and stream to the kernels.

Nothing here launches a kernel of Paddle's, which may not work on the card (see `health`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from bert_parity.encoders.core.operation import Parts
from bert_parity.encoders.core.parameters import ParameterGroup, find_group
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer

core: Any = paddle.base.core  # its stubs leave out what only GPU builds have

DTYPES: dict[str, Any] = {name: getattr(paddle, name) for name in NUMPY_DTYPES}

# By number, because hashing and comparing Paddle's dtype objects takes over a microsecond for each tensor.
_NAMES = {int(dtype): name for name, dtype in DTYPES.items()}
_DTYPE_CLASS: Any = type(paddle.float32)


def dtype_name(dtype: Any) -> str:
    name = _NAMES.get(int(dtype)) if type(dtype) is _DTYPE_CLASS else None
    if name is None:
        raise TypeError(f"the fused kernels do not take {dtype}")
    return name


def current_place() -> Any:
    return place_of(current_device())


def place_of(device: int | None) -> Any:
    return paddle.CPUPlace() if device is None else paddle.CUDAPlace(device)


def current_device() -> int | None:
    """The CUDA device that `paddle.set_device` chose, or None for the host."""
    kind, _, number = paddle.device.get_device().partition(":")
    if kind not in ("cpu", "gpu"):
        raise ValueError(f"the fused kernels run on CPU and CUDA tensors, not on {kind}")
    return int(number) if kind == "gpu" else None


def buffer_of(tensor: Any) -> Buffer:
    if not isinstance(tensor, paddle.Tensor):
        raise TypeError(f"expected a paddle.Tensor, not {type(tensor).__name__}")
    place = tensor.place
    # A `DataLoader` leaves its batches in pinned memory, and Paddle's own ops copy them to the card.
    if place.is_cuda_pinned_place() and (card := current_device()) is not None:
        tensor = tensor._copy_to(place_of(card), True)
        place = tensor.place
    shape, pointer = tuple(tensor.shape), tensor.data_ptr()
    if not pointer and 0 not in shape:
        raise ValueError(
            f"the tensor {tensor.name} has no memory; was it built lazily and never initialised?"
        )
    device = None
    if place.is_gpu_place():
        device = place.gpu_device_id()
    elif not (place.is_cpu_place() or place.is_cuda_pinned_place()):
        raise ValueError(f"the fused kernels run on CPU and CUDA tensors, not on {place}")
    strides = None if not pointer or tensor.is_contiguous() else tuple(tensor.get_strides())
    return Buffer(pointer or 0, shape, dtype_name(tensor.dtype), tensor, device, strides)


def buffers_of(tensors: Iterable[Any]) -> list[Any]:
    return [None if tensor is None else buffer_of(tensor) for tensor in tensors]


def group_of(tensors: Sequence[Any]) -> ParameterGroup | None:
    fingerprint = tuple([(x.data_ptr(), int(x.dtype), x.is_contiguous(), *x.shape) for x in tensors])
    return find_group(fingerprint, lambda: buffers_of(tensors))


def tensors_in(found: Parts) -> list[Any]:
    """Views of the block that an operation allocated."""
    dtypes = {part.dtype for part in found.parts if part}
    typed = {dtype: paddle._C_ops.view_dtype(found.block.owner, DTYPES[dtype]) for dtype in dtypes}
    tensors: list[Any] = [None] * len(found.parts)
    for index, part in enumerate(found.parts):
        if part:
            first = part.offset // NUMPY_DTYPES[part.dtype].itemsize
            tensors[index] = typed[part.dtype]._slice(first, first + math.prod(part.shape))
            tensors[index].get_tensor()._set_dims(list(part.shape))
    return tensors


def tensor_of(buffer: Buffer) -> Any:
    """The tensor behind a buffer that an operation allocated, or behind some of its rows."""
    tensor = buffer.owner
    if (shape := tuple(tensor.shape)) != buffer.shape:
        if math.prod(shape) != buffer.size:
            first = (buffer.pointer - tensor.data_ptr()) // (math.prod(shape[1:]) * buffer.itemsize)
            return tensor._slice(first, first + buffer.shape[0])
        tensor.get_tensor()._set_dims(list(buffer.shape))
    return tensor


@functools.cache
def _allocator(device: int | None) -> Any:
    # What `paddle.empty` calls. That wrapper takes longer than the allocation, and cannot be given a place.
    empty, place = paddle._C_ops.empty, place_of(device)

    def allocate(shape: tuple[int, ...], dtype: str) -> Buffer:
        tensor = empty(list(shape), DTYPES[dtype], place)
        return Buffer(tensor.data_ptr() or 0, shape, dtype, tensor, device)

    return allocate


def stream_on(device: int | None) -> int:
    return 0 if device is None else core._get_current_stream(device).cuda_stream


def context_on(device: int | None) -> Context:
    # Paddle allocates on its current card, whichever one the place names.
    if device is not None and current_device() != device:
        raise ValueError(f'the input is on gpu:{device}; call paddle.set_device("gpu:{device}") first')
    return Context(_allocator(device), device, stream_on(device))


def paddle_array(array: Any, dtype: str | None = None) -> np.ndarray:
    """A contiguous array as Paddle takes it, which for bfloat16 is as uint16."""
    array = numpy_array(np.asarray(array))
    array = np.ascontiguousarray(array, NUMPY_DTYPES[dtype] if dtype else None)
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def numpy_array(array: np.ndarray) -> np.ndarray:
    """An array from Paddle, with uint16 read as the bfloat16 that it stands for."""
    return array.view(NUMPY_DTYPES["bfloat16"]) if array.dtype == np.uint16 else array


def to_tensor(array: np.ndarray, stop_gradient: bool = True) -> Any:
    """A copy of the array on the current device, in its own dtype."""
    return paddle.to_tensor(paddle_array(array), stop_gradient=stop_gradient)


def to_numpy(tensor: Any) -> np.ndarray:
    return numpy_array(tensor.numpy())


def set_parameter(parameter: Any, array: np.ndarray) -> None:
    """`set_value` for an array of any float dtype, which NumPy rounds to the parameter's.

    In a static graph this writes to the global scope, so run the startup program first.
    """
    if list(array.shape) != list(parameter.shape):
        raise ValueError(f"{parameter.name} has shape {list(parameter.shape)}, not {list(array.shape)}")
    holder = parameter if paddle.in_dynamic_mode() else paddle.static.global_scope().find_var(parameter.name)
    if holder is None:
        raise ValueError(f"{parameter.name} is not in the global scope; run the startup program first")
    holder.get_tensor().set(paddle_array(array, dtype_name(parameter.dtype)), current_place())
