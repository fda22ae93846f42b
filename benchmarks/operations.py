"""Bias-FC with GELU, and dropout-add-LayerNorm, on BERT-large's full batch."""

from __future__ import annotations

import cupy
import torch
from torch.nn import functional as stock

from benchmarks.case import OURS, Case, Goal
from benchmarks.suites import DTYPES
from benchmarks.verification import DROPOUT_KEY, formula_results, require_close
from benchmarks.workloads import BATCH, DROPOUT, LENGTH, random, training_step
from bert_parity.encoders.pytorch import functional
from bert_parity.kernels.core.dropout import hidden_keep, keep_scale

ROWS, WIDTH, EPS = BATCH * LENGTH, 1024, 1e-12
COPY = "a copy of as many bytes"


def _bias_fc(dtype: str) -> Case:
    x, weight = random(dtype, ROWS, WIDTH), random(dtype, 4 * WIDTH, WIDTH, scale=WIDTH**-0.5)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, random(dtype, 4 * WIDTH))]
    upstream = random(dtype, ROWS, 4 * WIDTH)

    def formula(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return stock.gelu(stock.linear(x, weight, bias))

    compiled = torch.compile(formula, dynamic=False)
    contenders = {
        OURS: training_step(lambda: functional.linear(*inputs, activation="gelu_erf"), inputs, upstream),
        "cuBLAS, compiled activation": training_step(lambda: compiled(*inputs), inputs, upstream),
    }

    def verify() -> None:
        expected = formula_results(formula, inputs, upstream)
        for name, step in contenders.items():
            require_close(name, step(), expected)

    goal = Goal("Bias-FC with GELU, forward and backward", 1.1)
    return Case(f"{ROWS} x {WIDTH} to {4 * WIDTH}", dtype, [goal], dict(contenders), verify, "graph")


def _norm(dtype: str) -> list[Case]:
    """Each direction reads two matrices and writes two, as a copy of a double one does."""
    shapes = (ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,), (WIDTH,)
    inputs = [random(dtype, *shape, gradient=True) for shape in shapes]
    upstream, source, target = (random(dtype, rows, WIDTH) for rows in (ROWS, 2 * ROWS, 2 * ROWS))

    def forward() -> torch.Tensor:
        return functional.dropout_add_layer_norm(*inputs, eps=EPS, dropout=DROPOUT, dropout_key=DROPOUT_KEY)

    output = forward()

    def backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, inputs, upstream, retain_graph=True)

    def formula(
        x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        keep = torch.from_dlpack(hidden_keep(DROPOUT_KEY, 0, DROPOUT, 0, ROWS, WIDTH, cupy))
        return stock.layer_norm(residual + x * keep * keep_scale(DROPOUT), (WIDTH,), gain, bias, EPS)

    def verify() -> None:
        require_close(OURS, [forward(), *backward()], formula_results(formula, inputs, upstream))

    return [
        Case(
            f"{ROWS} x {WIDTH}",
            dtype,
            [Goal(f"Dropout-add-LayerNorm {step.__name__}, share of copy bandwidth", 0.8)],
            {OURS: step, COPY: lambda: target.copy_(source)},
            verify,
            "graph",
        )
        for step in (forward, backward)
    ]


def cases() -> list[Case]:
    return [case for dtype in DTYPES for case in (_bias_fc(dtype), *_norm(dtype))]
