"""Programmatic dependent launch, which CuPy's own call cannot ask for.

The kernel's blocks are placed, and set up their barriers, while the kernel before them ends.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

FIRST_DRIVER = 12030  # earlier ones cannot capture such a launch in a graph


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


@functools.lru_cache(maxsize=4096)
def _configuration(blocks: int, threads: int, shared: int, stream: int) -> Any:
    driver = _driver()
    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared, stream, [early], 1
    return config


class EarlyKernel:
    """Launches a cupy.RawKernel so that it starts early."""

    def __init__(self, raw: Any, threads: int, shared: int):
        self._raw, self._function = raw, _driver().CUfunction(raw.kernel.ptr)
        self._threads, self._shared = threads, shared

    def __call__(self, blocks: int, parameters: bytes, stream: int) -> None:
        config = _configuration(blocks, self._threads, self._shared, stream)
        table = ctypes.c_char_p(parameters)  # The driver takes an array of pointers, one for each argument.
        (status,) = _driver().cuLaunchKernelEx(config, self._function, ctypes.addressof(table), 0)
        if status:
            raise RuntimeError(f"{self._raw.name} could not be launched: {status!r}")
