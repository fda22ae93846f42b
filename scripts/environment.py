"""Choose the Python environment for `make`, build it if need be, and print its path.

    environment.py python     the interpreter to use
    environment.py paddle2    a folder that, first on PYTHONPATH, replaces Paddle with 2.6.2; or nothing

This runs before anything is installed, so it uses the standard library alone.
"""

from __future__ import annotations

import argparse
import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "requirements"
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
PADDLE2 = ROOT / ".venv-paddle2"
SUPPORTED_PYTHONS = ("3.11", "3.12")
RUNTIME_MODULES = ("numpy", "scipy", "ml_dtypes", "h5py", "psutil", "safetensors", "tokenizers")

_COMPUTE_MAJOR, _COMPUTE_MINOR = 75, 76  # In the driver's CUdevice_attribute.


class Driver(NamedTuple):
    cuda: int  # The newest major version of CUDA that it supports.
    capability: int  # Of the first card: 90 for sm_90.


class SetUpError(Exception):
    pass


def say(message: str) -> None:
    print(f"set-up: {message}", file=sys.stderr, flush=True)


def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        cuda.cuInit(0)
        or cuda.cuDriverGetVersion(ctypes.byref(version))
        or cuda.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_MAJOR, 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_MINOR, 0)
    )
    return None if failed else Driver(version.value // 1000, 10 * major.value + minor.value)


def cuda_plan(driver: Driver | None) -> tuple[str, list[str]]:
    """The requirements file that fits the driver, and what the user should know about the choice."""
    if driver is None:
        return "nvrtc.txt", ["no NVIDIA GPU is usable, so CuPy is left out and NumPy serves the kernels"]
    card = f"sm_{driver.capability}"
    if driver.cuda < 12 or driver.capability < 80:
        return "nvrtc.txt", [
            f"the kernels need sm_80 and CUDA 12, and this machine has {card} and CUDA {driver.cuda}: "
            "CuPy is left out and NumPy serves the kernels"
        ]
    cuda = min(driver.cuda, 13)
    verdict = "whose own kernels cannot run on this card" if driver.capability >= 90 else "an older release"
    notes = [
        f"found {card} and a driver for CUDA {driver.cuda}: using cupy-cuda{cuda}x",
        "Paddle is the CPU build, with its tensors staged through the CUDA kernels; "
        f"PyPI's newest paddlepaddle-gpu is 2.6.2, {verdict}",
    ]
    if cuda == 12:
        notes.append("PyPI's PyTorch needs a CUDA 13 driver to use the GPU itself: see docs/installation.md")
    return f"cuda{cuda}.txt", notes


def succeeds(*command: object) -> bool:
    try:
        return subprocess.run([str(part) for part in command], capture_output=True).returncode == 0
    except OSError:
        return False


def pip_install(python: object, *arguments: object) -> None:
    command = [str(part) for part in (python, "-m", "pip", "install", "--quiet", *arguments)]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SetUpError("pip failed, for the reason above")


def index_reachable(python: object) -> bool:
    return succeeds(python, "-m", "pip", "index", "versions", "--retries=1", "--timeout=5", "psutil")


def lacking_modules(python: object) -> list[str]:
    probe = "import importlib.util, sys; print(*(m for m in sys.argv[1:] if not importlib.util.find_spec(m)))"
    try:
        return subprocess.check_output([str(python), "-c", probe, *RUNTIME_MODULES], text=True).split()
    except (OSError, subprocess.CalledProcessError):
        return ["a working Python"]


def fingerprint(choice: str, *files: Path) -> str:
    """What an environment was built from. A checkout that has moved needs its install again."""
    return hashlib.sha256(
        f"{ROOT} {choice}".encode() + b"".join(file.read_bytes() for file in files)
    ).hexdigest()


def is_current(stamp: Path, expected: str) -> bool:
    return stamp.is_file() and stamp.read_text() == expected


def create_venv() -> bool:
    for python in (sys.executable, *(f"python{version}" for version in SUPPORTED_PYTHONS)):
        check = f"import sys; assert '%d.%d' % sys.version_info[:2] in {SUPPORTED_PYTHONS}"
        if succeeds(python, "-c", check) and succeeds(python, "-m", "venv", VENV):
            return True
    return False


def choose_python() -> str:
    cuda_file, notes = cuda_plan(find_driver())
    stamp = VENV / "built-from"
    expected = fingerprint(cuda_file, ROOT / "pyproject.toml", *sorted(REQUIREMENTS.glob("*.txt")))
    if VENV_PYTHON.exists() and is_current(stamp, expected):
        return str(VENV_PYTHON)

    existed = VENV.exists()
    try:
        build_venv(cuda_file, notes)
    except SetUpError as obstacle:
        if not existed:
            shutil.rmtree(VENV, ignore_errors=True)
        return existing_python(str(obstacle))
    stamp.write_text(expected)
    return str(VENV_PYTHON)


def build_venv(cuda_file: str, notes: list[str]) -> None:
    if not VENV_PYTHON.exists() and not create_venv():
        raise SetUpError(f"no Python {' or '.join(SUPPORTED_PYTHONS)} here can make a virtual environment")
    if not index_reachable(VENV_PYTHON):
        raise SetUpError("no package index answers")
    for note in (*notes, "installing the pinned packages into .venv; the first time takes a few minutes"):
        say(note)
    pip_install(VENV_PYTHON, "-r", REQUIREMENTS / "dev.txt")
    # Apart, since for CUDA 12 it replaces a package that PyTorch has brought.
    pip_install(VENV_PYTHON, "-c", REQUIREMENTS / "constraints.txt", "-r", REQUIREMENTS / cuda_file)
    pip_install(VENV_PYTHON, "--no-deps", "--no-build-isolation", "--editable", ROOT)


def existing_python(obstacle: str) -> str:
    if os.environ.get("CI"):
        raise SetUpError(f"{obstacle}, and CI must use the pinned environment.")
    for python in (VENV_PYTHON, sys.executable):
        if not (lacking := lacking_modules(python)):
            say(f"{obstacle}: using {python} as it is")
            return str(python)
    raise SetUpError(
        f"{obstacle}, and {sys.executable} lacks {', '.join(lacking)}. "
        "Give an environment that has them: make PYTHON=your/python."
    )


def paddle2_folder(python: str) -> str:
    """Only .venv gets one: an environment of the user's own is never added to."""
    if python != str(VENV_PYTHON):
        return ""
    requirements, stamp = REQUIREMENTS / "paddle2.txt", PADDLE2 / "built-from"
    expected = fingerprint((VENV / "pyvenv.cfg").read_text(), requirements)
    if not is_current(stamp, expected):
        if not index_reachable(python):
            return ""
        say(f"installing Paddle 2.6.2 into {PADDLE2.name}")
        shutil.rmtree(PADDLE2, ignore_errors=True)
        pip_install(python, "--no-deps", "--target", PADDLE2, "-r", requirements)
        stamp.write_text(expected)
    return str(PADDLE2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("python", "paddle2"))
    parser.add_argument("python", nargs="?", help="for paddle2: the interpreter in use")
    arguments = parser.parse_args()
    try:
        print(choose_python() if arguments.what == "python" else paddle2_folder(arguments.python))
    except SetUpError as error:
        say(str(error))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
