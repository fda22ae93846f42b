"""Compiling a kernel file to a cubin with NVRTC, which needs no GPU, and caching the result on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bert_parity.kernels.cuda.launch import libraries
from bert_parity.kernels.cuda.launch.structs import StructType, layout_assertions

SOURCES = Path(__file__).parents[1]
FIRST_FOR_HOPPER = 12, 9
"""Earlier versions of NVRTC serialise the `wgmma` instructions of the products (ptxas's note C7515)."""
_DIGEST_BYTES = hashlib.sha256().digest_size


class Program(NamedTuple):
    """The kernels of `file`.cu, the structs that they take, and macros that depend on no batch's shape."""

    file: str
    structs: tuple[StructType, ...] = ()
    macros: tuple[tuple[str, int], ...] = ()

    @property
    def path(self) -> Path:
        return next(SOURCES.glob(f"*/{self.file}.cu"))

    def text(self) -> bytes:
        return self.path.read_bytes() + layout_assertions(self.structs).encode()


def program(file: str, *structs: StructType, **macros: int) -> Program:
    return Program(file, structs, tuple(macros.items()))


def _nvrtc(function: str, *arguments: Any) -> None:
    libraries.call("nvrtc", f"nvrtc{function}", *arguments)


def _read(handle: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _nvrtc(f"Get{what}Size", handle, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    _nvrtc(f"Get{what}", handle, data)
    return data.raw


def compile_program(source: Program, architecture: str) -> tuple[bytes, str]:
    """The cubin for an architecture such as "sm_90a", and the assembler's report of registers and spills."""
    options = [f"-arch={architecture}", "-std=c++17", "-default-device", f"-I{SOURCES}", "--ptxas-options=-v"]
    options += [f"-D{name}={int(value)}" for name, value in source.macros]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # We keep our own, and an entry of the driver's has no report.
    handle, encoded = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    _nvrtc("CreateProgram", ctypes.byref(handle), source.text(), source.path.name.encode(), 0, None, None)
    try:
        try:
            _nvrtc("CompileProgram", handle, len(encoded), encoded)
        except RuntimeError as error:
            log = _read(handle, "ProgramLog").rstrip(b"\0").decode()
            raise RuntimeError(f"{source} does not compile for {architecture}:\n{log}") from error
        return _read(handle, "CUBIN"), _read(handle, "ProgramLog").rstrip(b"\0").decode()
    finally:
        _nvrtc("DestroyProgram", ctypes.byref(handle))


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def _toolchain_digest() -> str:
    digest = hashlib.sha256(repr(nvrtc_version()).encode())
    for path in sorted([*SOURCES.rglob("*.cu"), *SOURCES.rglob("*.cuh"), Path(__file__)]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cache_directory() -> Path:
    if chosen := os.environ.get("BERT_PARITY_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bert-parity")


def cached_cubin(source: Program, architecture: str) -> bytes:
    """The cubin, from the cache if it is there and whole.

    An entry ends in its own SHA-256 and appears by renaming, so a damaged one is rebuilt and racing
    processes do no harm. A cache that cannot be written only costs time.
    """
    recipe = _toolchain_digest(), source.text(), source.macros, architecture
    name = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    path = cache_directory() / f"{source.file}-{architecture}-{name}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        cubin, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
        if cubin and hashlib.sha256(cubin).digest() == digest:
            return cubin
    cubin, _ = compile_program(source, architecture)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
            draft.replace(path)
    return cubin


def cached_cubins(sources: Sequence[Program], architecture: str) -> list[bytes]:
    """`cached_cubin` of each, on a thread of its own: NVRTC leaves the interpreter free."""
    if len(sources) < 2:
        return [cached_cubin(source, architecture) for source in sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(functools.partial(cached_cubin, architecture=architecture), sources))
