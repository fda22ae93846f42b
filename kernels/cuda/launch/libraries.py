"""NVIDIA's shared libraries, in the major version that the driver can run."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any


@functools.cache
def driver_major() -> int | None:
    """The newest CUDA that the driver runs, or None without a driver."""
    from cuda.bindings import driver

    try:
        status, version = driver.cuDriverGetVersion()
    except RuntimeError:
        return None
    return None if status else version // 1000


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Raises RuntimeError if it is not installed.

    cuda-pathfinder takes the newest version. But PyTorch brings CUDA 13's wheels to a machine whose driver
    stops at 12, so a wheel of the driver's own major comes first.
    """
    from cuda.pathfinder import load_nvidia_dynamic_lib

    pattern = f"nvidia/*/lib/lib{name}.so.{driver_major()}"
    wheel = next((found for folder in sys.path for found in Path(folder).glob(pattern)), None)
    return ctypes.CDLL(str(wheel or load_nvidia_dynamic_lib(name).abs_path))


def call(library: str, function: str, *arguments: Any) -> None:
    """A function that returns a status. Pointers and sizes must be given as `ctypes` values."""
    if status := getattr(load(library), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")
