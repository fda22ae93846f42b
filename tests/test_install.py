"""The package as a user gets it. The tests marked `install` take minutes and need a package index."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("kernels", "fixtures", "encoders", "parity")
TARGETS = {
    "torch": {"torch-fused", "torch-stock"},
    "paddle": {"paddle-fused", "paddle-static", "paddle-stock"},
}


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the source, so that the build neither sees nor leaves anything in the checkout."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    pytest.importorskip("setuptools", minversion="70.1")
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(source, folder / "source")
    code = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    run(sys.executable, "-c", code, cwd=folder / "source")
    (file,) = folder.glob("*.whl")
    return file


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    files = [file for folder in FOLDERS for file in (source / folder).rglob("*") if file.is_file()]
    expected = {f"bert_parity/{file.relative_to(source).as_posix()}" for file in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {f"bert_parity/{folder}/py.typed" for folder in FOLDERS} <= expected
    assert any(name.endswith(".cu") for name in expected)


@pytest.mark.install
@pytest.mark.parametrize(
    ("origin", "order"), [("wheel", ("paddle", "torch")), ("git", ("torch", "paddle"))], ids=["wheel", "git"]
)
def test_a_fresh_install_checks_with_one_framework_and_then_both(request, tmp_path, origin, order):
    # Older releases of pip take `name @ URL` only if the URL has a host.
    clone = ROOT.as_uri().replace("file://", "git+file://localhost")
    url = request.getfixturevalue("wheel").as_uri() if origin == "wheel" else clone
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs, expected = tmp_path / "env" / "bin", set()
    for framework in order:
        run(programs / "pip", "install", "--no-compile", f"bert-parity[{framework}] @ {url}", cwd=tmp_path)
        run(programs / "bert-parity", "check", "--preset", "tiny", "--json", "report.json", cwd=tmp_path)
        statuses = {
            row["name"]: row["status"]
            for row in json.loads((tmp_path / "report.json").read_text())["targets"]
        }
        expected |= TARGETS[framework]
        assert statuses == {
            name: "passed" if name in expected else "skipped" for names in TARGETS.values() for name in names
        }
    shutil.rmtree(tmp_path / "env")  # Gigabytes, which pytest would keep.
