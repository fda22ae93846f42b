"""A target's own process: it takes jobs from `process.Worker`, one at a time, until that goes away."""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import zlib  # noqa: F401  Paddle 2.6.2 breaks it for the whole process unless it is loaded first.
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.runners import heartbeat
from bert_parity.parity.runners.jobs import attempt, load_inputs
from bert_parity.parity.runners.runner import runtime_of
from bert_parity.parity.runners.spec import Job, Target


def main(descriptor: int, name: str) -> None:
    connection, target = Connection(descriptor), Target(name)
    os.set_inheritable(descriptor, False)
    sys.argv = [name.rpartition(":")[0]]  # The user's file may parse them.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # To show where a hung target stands.
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    with contextlib.suppress(Exception, SystemExit):  # The job meets the same error, and reports it.
        runtime_of(target).preload(target)
    heartbeat.listener.set(lambda step: connection.send_bytes(json.dumps(step).encode()))
    while True:
        request = requests.get()
        job = Job(**request["job"] | {"settings": Settings(**request["job"]["settings"])})
        failure = attempt(target, load_inputs(request["inputs"]), job)
        connection.send_bytes(json.dumps(failure and asdict(failure)).encode())


def _listen(connection: Connection, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    try:
        while True:
            requests.put(json.loads(connection.recv_bytes()))
    except (EOFError, OSError):
        # Even a harness that was killed leaves nothing running. This process leads its own group.
        os.killpg(os.getpid(), signal.SIGKILL)
