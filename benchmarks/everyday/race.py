"""Timing contenders on batches that none of them has seen, and the peers' CUDA graphs."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.case import Case, Goal, is_peer, reason
from benchmarks.everyday.workload import Batch
from bert_parity.parity.verdict.allowance import OVERALL_FACTOR

ROUNDS = 5
STOCK, GRAPHED = "Hugging Face", "Hugging Face in a CUDA graph"


class Contender(NamedTuple):
    step: Callable[[Any], Any]
    draw: Callable[[int], Any]
    """A step's input, from a seed. That is not timed."""
    fixed_shape: bool = False

    def run(self, seeds: Sequence[int]) -> tuple[float, Any]:
        """Seconds a step, and the last result."""
        # cuDNN's attention plans anew for each shape, which would cost a stock model 30 to 100 ms a step.
        torch.backends.cuda.enable_cudnn_sdp(self.fixed_shape)
        inputs = [self.draw(seed) for seed in seeds]
        start = now()
        for given in inputs:
            result = self.step(given)
        return (now() - start) / len(inputs), result


def now() -> float:
    """The time once the card is idle."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def _empty_caches() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, BERT_PARITY_CACHE=folder, CUDA_CACHE_DISABLE="1"),
    ):
        yield


class Race:
    """Making one times each contender's first call, and then warms it up."""

    def __init__(self, contenders: dict[str, Contender], steps: int, warm_up: int) -> None:
        self.contenders, self._steps, self._warm_up = dict(contenders), steps, warm_up
        self.first_calls: dict[str, float] = {}
        self.unavailable: dict[str, str] = {}
        for name, contender in contenders.items():
            try:
                with _empty_caches():
                    self.first_calls[name] = contender.run([0])[0]
                if warm_up:
                    contender.run(range(1, 1 + warm_up))
            except Exception as error:
                if not is_peer(name):
                    raise
                self.unavailable[name] = reason(error)
                del self.contenders[name]

    @functools.cached_property
    def _samples(self) -> dict[str, list[float]]:
        names = list(self.contenders)
        samples: dict[str, list[float]] = {name: [] for name in names}
        for turn in range(ROUNDS):
            first = 1 + self._warm_up + turn * self._steps
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                seconds, result = self.contenders[name].run(range(first, first + self._steps))
                if not torch.as_tensor(result).isfinite().all():
                    raise AssertionError(f"the result of {name} is not finite")
                samples[name].append(1e3 * seconds)
        return samples

    def samples(self, name: str) -> list[float]:
        """Milliseconds a step. All contenders get the same batches, and each round starts with another."""
        return self._samples[name]

    def cases(self, workload: str, dtype: str, goals: list[Goal], verify: Callable[[], None]) -> list[Case]:
        steady = {name: functools.partial(self.samples, name) for name in self.contenders}
        first = {name: lambda name=name: [self.first_calls[name]] for name in self.contenders}
        first_goal = Goal(f"First call: {goals[0].row}", against=goals[0].against)
        verify = functools.cache(verify)
        return [
            Case(workload, dtype, goals, steady, verify, "own", unavailable=self.unavailable),
            Case(workload, dtype, [first_goal], first, verify, "own", "s"),
        ]


def graphed(step: Callable[[Batch], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
    """`step` on batches of one shape, captured in its first call as PyTorch's manual has it."""
    graph, inputs, outputs = torch.cuda.CUDAGraph(), {}, []

    def replay(batch: Batch) -> torch.Tensor:
        if not inputs:
            inputs.update({name: x.clone() for name, x in batch.items()})
            for _ in range(3):
                step(inputs)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                outputs.append(step(inputs))
        for name, x in batch.items():
            inputs[name].copy_(x)
        graph.replay()
        return outputs[0]

    return replay


def with_ready_mask(batch: Batch) -> Batch:
    """Stock takes this mask as it is, and so neither waits for the card nor builds an S x S one."""
    return batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None, :]}


def require_as_close(name: str, found: Any, exact: Any, honest: Any) -> None:
    """`exact` is the stock model's result in float32, and `honest` its result in half precision."""
    found, exact, honest = (torch.as_tensor(x).float() for x in (found, exact, honest))
    allowances = float((found - exact).norm() / (OVERALL_FACTOR * (honest - exact).norm()))
    if not allowances <= 1:
        raise AssertionError(f"{name} errs by {allowances:.3g} allowances")
