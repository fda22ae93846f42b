import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def environment():
    spec = importlib.util.spec_from_file_location("environment", ROOT / "scripts" / "environment.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fake_driver(version, major, minor, status=0):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=lambda pointer: answer(pointer, version),
        cuDeviceGetAttribute=lambda pointer, which, device: answer(pointer, {75: major, 76: minor}[which]),
    )


@pytest.mark.parametrize(
    ("driver", "file", "said"),
    [
        (fake_driver(13000, 9, 0), "cuda13.txt", "2.6.2, whose own kernels cannot run on this card"),
        (fake_driver(14010, 10, 0), "cuda13.txt", "cupy-cuda13x"),
        (fake_driver(12040, 8, 0), "cuda12.txt", "PyTorch needs a CUDA 13 driver"),
        (fake_driver(11080, 8, 0), "nvrtc.txt", "CUDA 11"),
        (fake_driver(13000, 7, 5), "nvrtc.txt", "sm_75"),
        (fake_driver(13000, 9, 0, status=100), "nvrtc.txt", "no NVIDIA GPU"),
    ],
)
def test_cupy_fits_the_driver_and_the_choice_is_explained(environment, monkeypatch, driver, file, said):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    chosen, notes = environment.cuda_plan(environment.find_driver())
    assert chosen == file
    assert (environment.REQUIREMENTS / file).is_file()
    assert said in " ".join(notes)


def test_with_no_index_the_existing_environment_serves_except_in_ci(tmp_path):
    for folder in ("scripts", "requirements"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # A .venv that cannot install anything, which is all that the script sees of a missing network.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)

    def choose(ci):
        command = [sys.executable, tmp_path / "scripts" / "environment.py", "python"]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CI": ci})

    result = choose("")
    assert result.returncode == 0
    assert f"using {result.stdout.strip()} as it is" in result.stderr
    subprocess.run([result.stdout.strip(), "-c", "import h5py"], check=True)
    assert (choose("true").returncode, choose("true").stdout) == (2, "")


def names_in(lines):
    return {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in lines if line[:1].isalpha()}


def test_every_dependency_is_in_the_pinned_environment():
    declared = names_in(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted, pinned = (
        names_in((ROOT / "requirements" / file).read_text().splitlines())
        for file in ("dev.txt", "constraints.txt")
    )
    assert "numpy" in declared
    assert declared <= wanted <= pinned
