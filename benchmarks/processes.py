"""What needs fresh processes: the time to compile, and Paddle beside PyTorch."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.case import OURS, Case, Goal
from benchmarks.verification import DROPOUT_KEY, oracle_results, require_close
from benchmarks.workloads import DROPOUT, describe, lengths_of, model_fixture
from bert_parity.fixtures import save_fixture

DTYPE = "float16"
PADDLE, PYTORCH = f"{OURS} under Paddle", f"{OURS} under PyTorch"
COLD, WARM = f"{OURS}, empty cache", f"{OURS}, filled cache"


def _has_gpu_paddle() -> bool:
    probe = "import zlib, paddle; raise SystemExit(not paddle.is_compiled_with_cuda())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def cases() -> list[Case]:
    folder = tempfile.TemporaryDirectory()
    fixture = model_fixture("large", lengths_of("wikipedia"))
    save_fixture(fixture, Path(folder.name, "fixture.h5"))
    expected = functools.cache(lambda: oracle_results(fixture, DTYPE, DROPOUT))

    @functools.cache
    def run(framework: str, turn: int) -> dict[str, Any]:
        """The first turn finds the kernel cache empty. A result counts only once it is verified."""
        paths = [str(Path(folder.name, name)) for name in ("fixture.h5", "results.npz", "cache")]
        command = [sys.executable, "-m", "benchmarks.one_process", framework, *paths[:2], str(DROPOUT_KEY)]
        caches = {"BERT_PARITY_CACHE": paths[2], "CUDA_CACHE_DISABLE": "1"}  # NVRTC has one of its own
        printed = subprocess.check_output(command, env=os.environ | caches, text=True)
        with np.load(paths[1]) as results:
            require_close(
                framework, [torch.tensor(array, device="cuda") for array in results.values()], expected()
            )
        return json.loads(printed.splitlines()[-1])

    def verify() -> None:
        run("torch", 0)

    workload = f"BERT-large, {describe('wikipedia')}"
    starts = Case(
        "A training step's kernels",
        DTYPE,
        [
            Goal("Compilation on first use", ours=COLD, limit=30),
            Goal("Loading on later starts", ours=WARM, limit=1),
        ],
        {COLD: lambda: [run("torch", 0)["loading"]], WARM: lambda: [run("torch", 1)["loading"]]},
        verify,
        "own",
        "s",
    )
    goal = Goal("Layer training step under Paddle, against ours under PyTorch", 1 / 1.05, PADDLE, (PYTORCH,))
    frameworks = Case(
        workload, DTYPE, [goal], {PYTORCH: lambda: run("torch", 1)["milliseconds"]}, verify, "own"
    )
    if _has_gpu_paddle():
        frameworks.contenders[PADDLE] = lambda: run("paddle", 2)["milliseconds"]
    else:
        frameworks.unavailable[PADDLE] = "no GPU build of Paddle is installed"
    return [starts, frameworks]
