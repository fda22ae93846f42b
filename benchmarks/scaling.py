"""Time and peak memory of training steps beyond one layer of the usual batch."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import peers
from benchmarks.case import OURS, Case, Goal
from benchmarks.layer import COMPILED_UNPADDED, UNPADDED
from benchmarks.verification import oracle_results, require_close
from benchmarks.workloads import (
    BATCH,
    Batch,
    describe,
    lengths_of,
    loaded,
    model_fixture,
    offsets_of,
    random,
    training_step,
)
from bert_parity.encoders.pytorch import BertEncoder

DTYPE = "float16"


def _peak_gigabytes(step: Callable[[], Any]) -> list[float]:
    """What a step allocates beyond its weights and input: activations, scratch and gradients."""
    # Autograd's thread frees the last step's gradients late. Counted in `before`, they would flatter this.
    time.sleep(0.1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return [(torch.cuda.max_memory_allocated() - before) / 2**30]


def _cases(
    workload: str, lengths: np.ndarray, layers: int, row: str, memory_target: float | None
) -> list[Case]:
    # The oracle sees the first two sequences, which is all that fits in float64 at these sizes.
    fixture = model_fixture("large", lengths[:2], layers)
    known = Batch(fixture, DTYPE)
    x, upstream = (
        torch.cat([first.detach(), random(DTYPE, int(lengths[2:].sum()), first.shape[1])])
        for first in (known.packed, known.packed_gradient)
    )
    x.requires_grad_()
    offsets, longest = offsets_of(lengths), int(lengths.max())
    ours = loaded(BertEncoder(fixture.config), fixture, DTYPE)
    eager, compiled = (loaded(peers.UnpaddedEncoder(fixture.config), fixture, DTYPE) for _ in range(2))
    compiled.compile_layers()
    contenders: dict[str, Callable[[], Any]] = {
        name: training_step(forward, [x, *module.parameters()], upstream)
        for name, module, forward in (
            (OURS, ours, lambda: ours.forward_packed(x, offsets)[-1]),
            (UNPADDED, eager, lambda: eager(x, offsets, longest)),
            (COMPILED_UNPADDED, compiled, lambda: compiled(x, offsets, longest)),
        )
    }

    @functools.cache
    def verify() -> None:
        expected = oracle_results(fixture, DTYPE)
        for name, module in ((OURS, ours), (UNPADDED, eager)):
            module.eval()
            require_close(name, [result[: len(known.packed)] for result in contenders[name]()[:2]], expected)
            module.train()

    peaks: dict[str, Callable[[], Any]] = {
        name: functools.partial(_peak_gigabytes, step) for name, step in contenders.items()
    }
    return [
        Case(workload, DTYPE, [Goal(row)], contenders, verify),
        Case(workload, DTYPE, [Goal(f"{row}, peak memory", memory_target)], peaks, verify, "own", "GiB"),
    ]


def stack_cases() -> list[Case]:
    workload = f"BERT-large, {describe('wikipedia')}"
    return _cases(workload, lengths_of("wikipedia"), 24, "24-layer training step", 1.0)


def cases() -> list[Case]:
    row = "Layer training step at scale"
    return [
        *_cases(f"BERT-large, {describe('wikipedia')}", lengths_of("wikipedia"), 1, row, None),
        *_cases(
            f"BERT-large, {10 * BATCH} x 512, Wikipedia", lengths_of("wikipedia", 10 * BATCH), 1, row, None
        ),
        *_cases("BERT-large, 7 x 4096, full", np.full(7, 4096), 1, row, None),
    ]
