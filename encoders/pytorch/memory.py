"""Lending PyTorch's tensors, allocator and stream to the kernels."""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cuda  # type: ignore[attr-defined]

from bert_parity.encoders.core.operation import Parts
from bert_parity.encoders.core.parameters import ParameterGroup, find_group
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.views import contiguous_strides

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in NUMPY_DTYPES}

# Masks and offsets hold small numbers, which have the same bits signed and unsigned.
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DTYPE_NAMES |= {torch.uint16: "int16", torch.uint32: "int32", torch.uint64: "int64"}

_DTYPE = operator.attrgetter("dtype")


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"expected a torch.Tensor or its dtype, not another library's {dtype}")
        raise TypeError(f"the fused kernels do not take {dtype}")
    return DTYPE_NAMES[dtype]


def buffer_of(tensor: torch.Tensor) -> Buffer:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    strides = None
    if not tensor.is_contiguous():
        tensor = tensor.resolve_neg()  # the imaginary part of a conjugate holds the opposite of its values
        strides = None if tensor.is_contiguous() else tensor.stride()
    if tensor.is_cuda:
        device = tensor.get_device()
    elif tensor.is_cpu:
        device = None
    else:
        raise ValueError(f"the fused kernels run on CPU and CUDA tensors, not on {tensor.device}")
    pointer = tensor.data_ptr()
    if not pointer and tensor.numel():
        raise ValueError(f"a {type(tensor).__name__} has no memory of its own here: it is sharded or freed")
    dtype = DTYPE_NAMES.get(tensor.dtype) or dtype_name(tensor.dtype)
    return Buffer(pointer, tuple(tensor.shape), dtype, tensor, device, strides)


def buffers_of(tensors: Iterable[torch.Tensor | None]) -> list[Any]:
    return [None if tensor is None else buffer_of(tensor) for tensor in tensors]


_recent_groups: deque[tuple[Any, ParameterGroup]] = deque(maxlen=4)
"""Each with the compiler's guard of its tensors' types, devices, dtypes, sizes and strides. That is one
call for all of them, and holds no reference. It also depends on the thread's modes, such as autocast."""


def group_of(tensors: Sequence[Any]) -> ParameterGroup | None:
    """This runs on every call of a model, so each question is put to all the tensors at once."""
    plain = torch.Tensor
    for guard, known in tuple(_recent_groups):
        same_kinds = len(tensors) == len(known.addresses) and guard.check(*tensors)
        if same_kinds and tuple(map(plain.data_ptr, tensors)) == known.addresses:
            return known
    if not set(map(type, tensors)) <= {plain, torch.nn.Parameter} or not all(
        map(plain.is_contiguous, tensors)
    ):
        return None
    fingerprint = *map(plain.data_ptr, tensors), *map(plain.size, tensors), *map(_DTYPE, tensors)
    if group := find_group(fingerprint, lambda: buffers_of(tensors)):
        guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        _recent_groups.appendleft((guard, group))
    return group


def tensors_in(found: Parts) -> list[torch.Tensor | None]:
    """Views of the block that an operation allocated, each a vector or a matrix."""
    dtypes = {part.dtype for part in found.parts if part}
    typed = {dtype: found.block.owner.view(DTYPES[dtype]) for dtype in dtypes}
    return [
        None
        if part is None
        else typed[part.dtype].as_strided(
            part.shape, (*part.shape[1:], 1), part.offset // DTYPES[part.dtype].itemsize
        )
        for part in found.parts
    ]


def tensor_of(buffer: Buffer) -> torch.Tensor:
    """The tensor behind a buffer that an operation allocated, or behind some of its rows."""
    tensor = buffer.owner
    if tensor.shape == buffer.shape:
        return tensor
    if tensor.numel() != buffer.size:
        first = (buffer.pointer - tensor.data_ptr()) // buffer.itemsize
        return tensor.as_strided(buffer.shape, tensor.stride(), first)
    # In place, because autograd forbids writing to a view that a custom function returned.
    return tensor.resize_(buffer.shape)


@functools.lru_cache(maxsize=4096)
def _sizes_and_strides(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """As plain integers. A size that comes from a config may be NumPy's."""
    return tuple(map(int, shape)), tuple(map(int, contiguous_strides(shape)))


@functools.cache
def _allocator(device: int | None) -> Any:
    place = torch.device("cpu") if device is None else torch.device("cuda", device)

    def allocate(shape: tuple[int, ...], dtype: str) -> Buffer:
        if device is not None and device == torch._C._cuda_getDevice():
            # What compiled code calls. It skips the dispatcher, which is most of `torch.empty`'s time.
            tensor = _empty_strided_cuda(*_sizes_and_strides(shape), DTYPES[dtype])
        else:
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device=place)
        return Buffer(tensor.data_ptr(), shape, dtype, tensor, device)

    return allocate


def stream_on(device: int | None) -> int:
    # The public `current_stream` builds a Python object, which takes as long as a kernel launch.
    return 0 if device is None else torch._C._cuda_getCurrentRawStream(device)


def context_on(device: int | None) -> Context:
    return Context(_allocator(device), device, stream_on(device))
