"""Holding each contender to the harness's oracle and allowances before it is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
import torch

from bert_parity.fixtures import Fixture
from bert_parity.fixtures.model.precision import PRECISIONS
from bert_parity.parity.core.arrays import Array
from bert_parity.parity.core.comparison import Expected
from bert_parity.parity.core.tensors import FORWARD, Key
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.allowance import expect

DROPOUT_KEY = 20180911


def as_array(tensor: torch.Tensor) -> Array:
    copy = tensor.detach().float().contiguous()
    torch.cuda.synchronize()
    return cupy.from_dlpack(copy)


def require_close(name: str, results: Sequence[torch.Tensor], expected: Sequence[Expected]) -> None:
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        actual = as_array(result).reshape(wanted.value.shape)
        comparison = wanted.compare(name, Key(0, FORWARD, "output"), actual)
        if not comparison.passed:
            raise AssertionError(f"result {index} of {name} errs by {comparison.ratio:.3g} allowances")


def oracle_results(
    fixture: Fixture, dtype: str, dropout: float = 0.0, backward: bool = True
) -> list[Expected]:
    """The encoder's output on the real rows and, if `backward`, its input's gradient."""
    oracle = Oracle(fixture, PRECISIONS[dtype], dropout, DROPOUT_KEY, cupy)
    exact = [oracle.layer(index) for index in range(oracle.depth)]

    def run(layers: Sequence[Any], precision: type) -> list[Array]:
        x, tape = oracle.real_rows(fixture.hidden_states).astype(precision), []
        for layer in layers:
            x, saved = layer.forward(x)
            tape += [(layer, saved)] * backward
        gradient = oracle.real_rows(fixture.output_gradient).astype(precision)
        for layer, saved in reversed(tape):
            gradient = layer.backward(saved, gradient)
        return [x, gradient][: 1 + backward]

    pairs = zip(
        run(exact, np.float64), run([oracle.honest(layer) for layer in exact], np.float32), strict=True
    )
    expected = [expect(value, honest, PRECISIONS[dtype]) for value, honest in pairs]
    cupy.get_default_memory_pool().free_all_blocks()
    return expected


def formula_results(
    formula: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], upstream: torch.Tensor
) -> list[Expected]:
    """A single op's output and gradients: its plain formula in float64, with allowances from the same
    formula in the inputs' dtype."""

    def run(dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = formula(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype).view_as(output))]

    name = str(upstream.dtype).removeprefix("torch.")
    pairs = zip(run(torch.float64), run(upstream.dtype), strict=True)
    return [expect(as_array(exact), as_array(honest), PRECISIONS[name]) for exact, honest in pairs]
