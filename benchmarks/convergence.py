"""Does FP8 learn as bfloat16 does? `python -m benchmarks.convergence`, on a GPU.

BERT-Mini is pre-trained from scratch on the source of Python's standard library, which is real text and
needs no download. One run has a wrong scale, to show that the comparison can fail.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import multiprocessing
import re
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.encoders.pretraining.copies import KeptCopies
from bert_parity.encoders.pytorch import BertConfig, BertForPreTraining, Lamb
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import narrow

MINI = BertConfig(8192, 256, 4, 4, 1024, "gelu_erf", max_position_embeddings=64)
BATCH, PEAK_RATE, TOLERANCE, SEEDS = 128, 5e-3, 0.02, (0, 1, 2)
_UNKNOWN, _MASK, _FIRST_WORD = 1, 2, 3
_HELD_OUT_BATCHES, _WRONG_BY = 16, 4096


class Run(NamedTuple):
    dtype: str
    seed: int
    wrong_scale: bool = False


def read_corpus() -> tuple[np.ndarray, np.ndarray]:
    """Rows of word ids, for training and held out. Every tenth file is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for pattern in ("*.py", "*/*.py") for path in root.glob(pattern))
    paths = [path for path in paths if path.parent.name not in ("test", "site-packages", "encodings")]
    files = [re.findall(rb"[A-Za-z]+|\S", path.read_bytes()) for path in paths]
    common = collections.Counter(word for words in files for word in words).most_common(
        MINI.vocab_size - _FIRST_WORD
    )
    ids, length = (
        {word: _FIRST_WORD + at for at, (word, _) in enumerate(common)},
        MINI.max_position_embeddings,
    )

    def rows(held_out: bool) -> np.ndarray:
        chosen = (words for at, words in enumerate(files) if (at % 10 == 0) == held_out)
        flat = np.array([ids.get(word, _UNKNOWN) for words in chosen for word in words])
        return flat[: len(flat) // length * length].reshape(-1, length)

    return rows(False), rows(True)


def draw_batch(rows: np.ndarray, random: np.random.Generator) -> PaddedBatch:
    ids = rows[random.integers(len(rows), size=BATCH)]
    hidden, ones = random.random(ids.shape) < 0.15, np.ones_like(ids)
    return PaddedBatch(np.where(hidden, _MASK, ids), 0 * ones, ones, ids * hidden, np.full(BATCH, -1))


_refresh = KeptCopies.refresh


def _refresh_wrongly(copies: KeptCopies, ctx: Context) -> None:
    """The bound on each weight's rows, truly about 1, sets the scale of GELU's result and of its gradient."""
    _refresh(copies, ctx)
    for part in copies._parts:
        for matrix in filter(None, (part.float8, part.transposed)):
            assert ctx.queue is not None
            ctx.queue.copy(narrow(matrix.facts, 0, 1, 1), Buffer.of(np.float32([_WRONG_BY])), wait=False)


def train(corpus: tuple[np.ndarray, np.ndarray], steps: int, run: Run) -> list[float]:
    """The held-out loss after each quarter of the steps."""
    torch.manual_seed(run.seed)
    model, random = BertForPreTraining(MINI, compute_dtype=run.dtype).cuda(), np.random.default_rng(run.seed)
    matrices, vectors = ([x for x in model.parameters() if x.ndim == rank] for rank in (2, 1))
    optimizer = Lamb([{"params": matrices}, {"params": vectors, "weight_decay": 0}], PEAK_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min(20 * done / steps, 1 - done / steps)
    )
    held_out = [draw_batch(corpus[1], np.random.default_rng(seed)) for seed in range(_HELD_OUT_BATCHES)]
    losses = []
    with (
        mock.patch.object(KeptCopies, "refresh", _refresh_wrongly)
        if run.wrong_scale
        else contextlib.nullcontext()
    ):
        for step in range(1, steps + 1):
            model.train()(*draw_batch(corpus[0], random))[0].backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % (steps // 4) == 0:
                with torch.no_grad():
                    losses.append(float(np.mean([model.eval()(*batch)[0].item() for batch in held_out])))
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    steps, corpus = parser.parse_args().steps, read_corpus()
    runs = [*(Run("bfloat16", seed) for seed in SEEDS), Run("float8", 0), Run("float8", 0, wrong_scale=True)]
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn")) as pool:
        curves = list(pool.map(functools.partial(train, corpus, steps), runs))
    mean = np.mean([curve[-1] for curve in curves[: len(SEEDS)]])
    print(f"{steps} steps on {torch.cuda.get_device_name()}; {corpus[0].size:,} training tokens")
    for run, curve in zip(runs, curves, strict=True):
        print(run, *(f"{loss:.4f}" for loss in curve), f"{curve[-1] / mean - 1:+.2%}")
    right, wrong = (abs(curve[-1] / mean - 1) <= TOLERANCE for curve in curves[len(SEEDS) :])
    return 0 if right and not wrong else 1


if __name__ == "__main__":
    sys.exit(main())
