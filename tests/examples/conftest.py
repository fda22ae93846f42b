import contextlib
import importlib
import json
import os
import re
import socket
import subprocess
import sys
import zlib  # noqa: F401  (before Paddle 2.6.2, which would corrupt it)
from pathlib import Path

import psutil
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def losses_in():
    return lambda printed: [float(loss) for loss in re.findall(r"^step .* loss (\S+)", printed, re.MULTILINE)]


@pytest.fixture
def events_in():
    def read(path):
        lines = path.read_text().splitlines()
        assert all(line.startswith(":::MLLOG ") for line in lines)
        return [json.loads(line.removeprefix(":::MLLOG ")) for line in lines]

    return read


@pytest.fixture
def port():
    """A free loopback port whose successor is free too."""
    for _ in range(100):
        with contextlib.suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", 0)) as first:
            number = first.getsockname()[1]
            socket.create_server(("127.0.0.1", number + 1)).close()
            return number
    pytest.fail("found no two free ports in a row")


@pytest.fixture
def launch(tmp_path):
    """Run a framework's launcher on the CPU, and return what it printed."""

    def run(*words):
        paths = [
            str(EXAMPLES),
            *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))),
        ]
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        # Paddle's launcher would deal these out, even to processes that use none.
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        with (tmp_path / "launch.log").open("w") as log:
            process = psutil.Popen(
                [sys.executable, "-m", *map(str, words)],
                cwd=tmp_path,
                env=inherited | variables | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            status = process.wait(300)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()
        # On a failure Paddle's launcher prints the whole environment, which has no place in a test log.
        printed = re.sub(r"(?m)^env \{.*", "", (tmp_path / "launch.log").read_text())
        assert status == 0, printed
        return printed

    return run
