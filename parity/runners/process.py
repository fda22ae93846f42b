"""Running a target in a process of its own, under any interpreter."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from io import BufferedReader
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from bert_parity.parity.core.results import ERROR
from bert_parity.parity.runners.spec import Job, RunFailure

_OUTPUT_LINES, _OUTPUT_BYTES = 20, 8000

# Another interpreter gets this package, and nothing else that is installed beside it.
_BOOTSTRAP = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.ModuleSpec("bert_parity", None, is_package=True)
package = importlib.util.module_from_spec(spec)
package.__path__ = [sys.argv[1]]
sys.modules["bert_parity"] = package
try:
    import {module} as child
except ModuleNotFoundError as error:
    sys.exit(f"{{sys.executable}} lacks {{error.name}}. Install bert-parity there, to bring what it needs.")
"""


def python_command(python: str | None, module: str, statement: str) -> list[str]:
    """A command that imports one of our modules as `child` and runs `statement`."""
    code = _BOOTSTRAP.format(module=module) + statement
    return [python or sys.executable, "-P", "-u", "-c", code, str(Path(__file__).resolve().parents[2])]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Tail:
    """The end of what a process prints. The rest is dropped as it arrives."""

    def __init__(self, pipe: BufferedReader) -> None:
        self._kept = b""
        self._reader = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._reader.start()

    def _read(self, pipe: BufferedReader) -> None:
        with pipe:
            while chunk := pipe.read1():
                self._kept = (self._kept + chunk)[-_OUTPUT_BYTES:]

    def text(self) -> str:
        """Once the process has ended. A child that it set free may still hold the pipe."""
        self._reader.join(2)
        return self._kept.decode(errors="replace")


def _during(step: str, failure: RunFailure) -> RunFailure:
    return replace(failure, reason=f"{failure.reason} ({step})") if step else failure


class Worker:
    """Starts at once, so that the framework is imported by the time there is a job."""

    def __init__(self, name: str, python: str | None, threads: int) -> None:
        self._name, self._python, self._threads = name, python, threads
        self._lock = threading.Lock()
        self._closed = False
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._ensure_running()

    def run(
        self, inputs: Path, job: Job, timeout: float, on_step: Callable[[str], None]
    ) -> RunFailure | None:
        """Each step that the job announces has `timeout` anew."""
        if (running := self._ensure_running()) is None:
            return RunFailure(ERROR, "interrupted")
        process, connection = running
        deadline, step = time.monotonic() + timeout, ""
        with contextlib.suppress(EOFError, OSError):
            connection.send_bytes(json.dumps({"inputs": str(inputs), "job": asdict(job)}).encode())
            # A child of the target's may hold the pipe open after the target has died.
            while (ready := connection.poll(0.2)) or process.poll() is None or connection.poll():
                if not ready:
                    if time.monotonic() > deadline:
                        return _during(step, self._hung(process, timeout))
                elif isinstance(reply := json.loads(connection.recv_bytes()), str):
                    deadline, step = time.monotonic() + timeout, reply
                    on_step(step)
                else:
                    return reply and self._with_output(RunFailure(**reply))
        return _during(step, self._died(process))

    def stop(self) -> None:
        """End the process and its children. Another job starts a new one."""
        with self._lock:
            if self._running:
                process, _ = self._running
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                self._running = None

    def close(self) -> None:
        self._closed = True
        self.stop()

    def _ensure_running(self) -> tuple["subprocess.Popen[bytes]", Connection] | None:
        with self._lock:
            if self._running is None and not self._closed:
                ours, theirs = Pipe()
                command = python_command(
                    self._python, f"{__package__}.worker", "child.main(int(sys.argv[2]), sys.argv[3])"
                )
                with theirs:
                    process = subprocess.Popen(
                        [*command, str(theirs.fileno()), self._name],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        env=self._environment(),
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
                assert isinstance(process.stdout, BufferedReader)
                self._running, self._tail = (process, ours), _Tail(process.stdout)
            return self._running

    def _environment(self) -> dict[str, str]:
        environment = {"OMP_NUM_THREADS": str(self._threads), **os.environ}
        environment.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # NVIDIA's containers set it.
        return environment

    def _hung(self, process: "subprocess.Popen[bytes]", timeout: float) -> RunFailure:
        process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        self.stop()
        return RunFailure(
            ERROR, f"hung: timed out after {timeout:g} s; --timeout allows longer", self._output()
        )

    def _died(self, process: "subprocess.Popen[bytes]") -> RunFailure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self.stop()
        status = process.returncode
        if status == -signal.SIGKILL:
            reason = "was killed (SIGKILL), most likely for running out of memory"
        elif status < 0:
            reason = f"crashed: {signal.strsignal(-status)} (signal {-status})"
        else:
            reason = f"crashed: its process ended with exit status {status}"
        return RunFailure(ERROR, reason, self._output())

    def _with_output(self, failure: RunFailure) -> RunFailure:
        if not failure.output:
            return failure
        self.stop()  # A crash may have left the process, or its GPU context, unusable.
        return RunFailure(failure.status, failure.reason, f"{self._output()}\n{failure.output}".strip("\n"))

    def _output(self) -> str:
        lines = self._tail.text().splitlines()
        kept = [line for line in lines if line.strip() and not line.startswith("Extension modules:")]
        return "\n".join(kept[-_OUTPUT_LINES:])
