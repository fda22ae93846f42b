"""Loading kernels into CuPy and launching them on the caller's stream. CuPy is imported on first use."""

from __future__ import annotations

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch import compiler, libraries
from bert_parity.kernels.cuda.launch.compiler import Program
from bert_parity.kernels.cuda.launch.early_launch import FIRST_DRIVER, EarlyKernel

Allocator = Callable[[tuple[int, ...], str], Buffer]
Launcher = Callable[[int, bytes, int], None]
"""Queues work, given a count of blocks, the struct of its arguments and a stream."""

_COPY_ANY_DIRECTION = 4  # cudaMemcpyDefault
_WIDEST_ALIGNMENT = 64
_OLD_COMPILER = (
    "NVRTC {}.{} makes Hopper's tensor-core instructions wait for each other, which slows the products; "
    "pip install --upgrade 'nvidia-cuda-nvrtc-cu12>=12.9'"
)


class Kernel(NamedTuple):
    """A function of a program, with its block's size and dynamic shared memory."""

    program: Program
    entry: str
    threads: int
    shared: int = 0
    starts_early: bool = False
    """It calls `await_earlier_kernels`, so on Hopper it may start before the kernel in front has ended."""


class Card(NamedTuple):
    capability: int
    processors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.is_hopper else f"sm_{self.capability}"


@functools.cache
def _cupy() -> Any:
    import cupy

    return cupy


@functools.cache
def card(device: int) -> Card:
    handle = _cupy().cuda.Device(device)
    found = Card(int(handle.compute_capability), handle.attributes["MultiProcessorCount"])
    if found.capability < 80:
        raise RuntimeError(f"CUDA device {device} is {found.architecture}; the kernels need sm_80 or newer")
    return found


def current_device() -> int:
    return _cupy().cuda.runtime.getDevice()


class on_device:
    """Makes a device current. Unlike CuPy's, it also gives a thread with no CUDA call yet its context."""

    __slots__ = ("device", "previous")

    def __init__(self, device: int):
        self.device = device

    def __enter__(self) -> None:
        self.previous = current_device()
        _cupy().cuda.runtime.setDevice(self.device)

    def __exit__(self, *error: object) -> None:
        if self.previous != self.device:
            _cupy().cuda.runtime.setDevice(self.previous)


@functools.cache
def cuda_problem() -> str | None:
    """Why the CUDA kernels cannot run in this process, or None if they can."""
    try:
        card(current_device())
        if (major := compiler.nvrtc_version()[0]) > (limit := libraries.driver_major() or major):
            return f"NVRTC {major} is too new for a CUDA {limit} driver; install bert-parity[cuda{limit}]"
    except ImportError as error:
        return f"{error.name or error} cannot be imported; install bert-parity[cuda12] or bert-parity[cuda13]"
    except RuntimeError as error:
        return " ".join(str(error).split())
    return None


@functools.cache
def cupy_stream(pointer: int, device: int) -> Any:
    cuda = _cupy().cuda
    if pointer == 0:
        return cuda.Stream.null
    if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream
        return cuda.Stream.from_external(_ForeignStream(pointer))
    return cuda.ExternalStream(pointer, device)


class _ForeignStream(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


_modules: dict[tuple[Program, int], Any] = {}


def load_programs(sources: Sequence[Program], device: int) -> None:
    """Make each a cupy.RawModule from our own cubin: CuPy's compiler would flush denormals to zero."""
    if card(device).is_hopper and compiler.nvrtc_version() < compiler.FIRST_FOR_HOPPER:
        warnings.warn(_OLD_COMPILER.format(*compiler.nvrtc_version()), stacklevel=1)
    cubins = compiler.cached_cubins(sources, card(device).architecture)
    with on_device(device), tempfile.TemporaryDirectory() as scratch:
        for index, (source, cubin) in enumerate(zip(sources, cubins, strict=True)):
            path = Path(scratch, f"{index}.cubin")
            path.write_bytes(cubin)
            module = _cupy().RawModule(path=str(path))
            module.compile()
            _modules.setdefault((source, device), module)


def load_kernels(kernels: Iterable[Kernel], device: int) -> None:
    """Have their programs loaded. Those that are new compile side by side."""
    if missing := {kernel.program for kernel in kernels if (kernel.program, device) not in _modules}:
        load_programs(list(missing), device)


@functools.cache
def _launcher(kernel: Kernel | Launcher, device: int) -> Launcher:
    if not isinstance(kernel, Kernel):
        return kernel
    limit = _cupy().cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]
    if kernel.shared > limit:
        raise RuntimeError(
            f"{kernel.entry} needs {kernel.shared} bytes of shared memory in this dtype and size, "
            f"but CUDA device {device} has {limit}; use float16 or bfloat16"
        )
    load_kernels([kernel], device)
    raw = _modules[kernel.program, device].get_function(kernel.entry)
    raw.max_dynamic_shared_size_bytes = kernel.shared
    if (
        kernel.starts_early
        and card(device).is_hopper
        and _cupy().cuda.runtime.driverGetVersion() >= FIRST_DRIVER
    ):
        return EarlyKernel(raw, kernel.threads, kernel.shared)

    def launch(blocks: int, parameters: bytes, stream: int) -> None:
        by_value = np.frombuffer(parameters, (np.void, len(parameters)))
        raw(
            (blocks,),
            (kernel.threads,),
            (by_value,),
            shared_mem=kernel.shared,
            stream=cupy_stream(stream, device),
        )

    return launch


class Launch(NamedTuple):
    kernel: Kernel | Launcher
    """One of ours, or a call of a library."""
    blocks: int
    parameters: bytes
    """The one struct that every kernel takes, padded to the widest alignment that it may have."""


class SpareRows(NamedTuple):
    """In each matrix of `total` rows, a product need not write those from `first` on."""

    total: int
    first: Buffer
    """One int32 on the device. Beyond `total`, the batch has not fitted, and no row need be written."""


class Queue:
    """One stream of one device, with the allocator for scratch memory on it."""

    __slots__ = ("card", "device", "empty", "hopper", "late_sums", "spare_rows", "stream")

    def __init__(self, allocate: Allocator, device: int, stream: int, hopper: bool):
        self.empty = allocate
        self.device = device
        self.stream = stream
        self.hopper = hopper
        self.card = card(device)
        self.late_sums: list[tuple[Buffer, Buffer]] | None = None
        self.spare_rows: SpareRows | None = None

    def launch(self, kernel: Kernel, blocks: int, parameters: Structure) -> None:
        if blocks >= 2**31:
            raise ValueError(f"the tensors are too large: {kernel.entry} would need {blocks} blocks")
        if blocks:
            packed = bytes(parameters)
            self.launch_all((Launch(kernel, blocks, packed + bytes(-len(packed) % _WIDEST_ALIGNMENT)),))

    def launch_all(self, launches: Iterable[Launch]) -> None:
        device, stream = self.device, self.stream
        with on_device(device):
            for kernel, blocks, parameters in launches:
                _launcher(kernel, device)(blocks, parameters, stream)

    def derive(self, make: Callable[[int], bytes], pointer: int, size: int) -> bytes:
        """`make(pointer)`: `size` bytes of a struct that hold an address in a form of their own."""
        return make(pointer)

    def prepare(self, *kernels: Kernel) -> None:
        """Compile and load kernels that a later call may need."""
        load_kernels(kernels, self.device)

    def can_launch_graphs(self) -> bool:
        """Not inside the caller's own capture. The default stream is never captured."""
        return self.stream == 0 or not _cupy().cuda.runtime.streamIsCapturing(self.stream)

    def copy(self, target: Buffer, source: Buffer, wait: bool = True) -> None:
        """Copy between host and device in stream order."""
        cuda = _cupy().cuda
        if source.size:
            with on_device(self.device):
                cuda.runtime.memcpyAsync(
                    target.pointer, source.pointer, source.span, _COPY_ANY_DIRECTION, self.stream
                )
                if wait:
                    cuda.runtime.streamSynchronize(self.stream)

    def clear(self, target: Buffer) -> None:
        """Not a launch, so no script can hold it."""
        if target.size:
            with on_device(self.device):
                _cupy().cuda.runtime.memsetAsync(target.pointer, 0, target.span, self.stream)
