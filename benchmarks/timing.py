"""Timing contenders in turns, so that all meet the same clocks and temperature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 7
SLOW_ROUNDS = 3
SAMPLE_MS = 50.0  # long enough for the card's power control to settle
_CALLS_PER_GRAPH = 10

Step = Callable[[], Any]


def _milliseconds(step: Step, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if calls > 1:
        step()  # so that the device is busy, as in a long run, when the clock starts
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def _as_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    # Autograd runs a backward on the stream of its forward, which may have been made beforehand.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(_CALLS_PER_GRAPH):
            step()
    return graph.replay


def race(contenders: dict[str, Step], graph: bool, slow: tuple[str, ...] = ()) -> dict[str, list[float]]:
    """`ROUNDS` samples of each contender's milliseconds a call. Each round starts with another one."""
    steps = {name: _as_graph(step) if graph else step for name, step in contenders.items()}
    calls = {
        name: 1 if name in slow else max(2, round(SAMPLE_MS / _milliseconds(step, 2)))
        for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    names = list(steps)
    for index in range(SLOW_ROUNDS if slow else ROUNDS):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(_milliseconds(steps[name], calls[name]) / (_CALLS_PER_GRAPH if graph else 1))
    return samples
