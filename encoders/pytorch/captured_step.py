"""A whole training step, optimiser included, replayed from CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.kernels.core.sequences import bucket

_Counts = tuple[int, bool]


@dataclass
class _Shape:
    """The graphs for batches of one shape, by their counts, with the inputs that they read."""

    inputs: dict[str, Any]
    graphs: dict[_Counts | None, tuple[torch.cuda.CUDAGraph, Any]] = field(default_factory=dict)


def _count(mask: torch.Tensor) -> _Counts:
    """The packed rows that the mask needs, and whether a sequence starts with padding."""
    keep = mask.cpu().bool().numpy()
    return min(bucket(int(keep.sum())), keep.size), not keep[..., :1].all()


def _copies(outputs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), outputs)


def _built_in(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What a graph holds of an optimiser as constants: its numbers, and the addresses of its tensors."""
    # `load_state_dict` replaces the state. The old one is kept, so that no other takes its id.
    constants: dict[str, Any] = {"state": (id(optimizer.state), optimizer.state)}
    for group in optimizer.param_groups:
        for name, value in group.items():
            items = value if isinstance(value, list | tuple) else [value]
            constants.setdefault(name, []).extend(
                [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in items]
            )
    return constants


class CapturedStep:
    """`CapturedStep(step)(**batch)` is `step(**batch)`, at almost no cost to the host.

    `step` holds all of a step: forward, backward, clipping, a `capturable` optimiser and `zero_grad`. Once it
    is captured its Python no longer runs, so whatever changes, such as the learning rate, must be a tensor on
    the GPU. The batch's tensors may be on the host. What the step returns comes back as copies.

    There is a graph for each batch shape and each range of token counts in `attention_mask`, so pad to one
    length: the fused layers skip padding. Beyond `most_graphs` graphs, or shapes, a new kind of batch runs
    eagerly. A change to the optimiser that the graphs would miss is refused.
    """

    def __init__(self, step: Callable[..., Any], *, most_graphs: int = 64) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("CapturedStep needs a CUDA device; call the step itself on a CPU")
        self._step, self._most_graphs = step, most_graphs
        self._shapes: dict[Hashable, _Shape] = {}
        self._graph_count = 0
        self._optimizers: dict[torch.optim.Optimizer, dict[str, Any]] = {}
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __call__(self, **batch: Any) -> Any:
        tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        for name in batch.keys() - tensors.keys():
            if not isinstance(batch[name], int | float | str | None):
                raise TypeError(f"{name} is a {type(batch[name]).__name__}; give tensors, numbers or strings")
        self._check_optimizers()
        key = tuple((name, (x.shape, x.dtype) if name in tensors else x) for name, x in batch.items())
        if (shape := self._shapes.get(key)) is None:
            # The first batch of a shape runs eagerly, which builds the optimiser's state and compiles
            # kernels.
            inputs = batch | {name: x.to(self._stream.device, copy=True) for name, x in tensors.items()}
            if len(self._shapes) < self._most_graphs:
                self._shapes[key] = _Shape(inputs)
            return self._run_eagerly(inputs)

        for name, tensor in tensors.items():
            shape.inputs[name].copy_(tensor, non_blocking=not tensor.is_pinned())
        counts = _count(tensors["attention_mask"]) if "attention_mask" in tensors else None
        if counts not in shape.graphs:
            if self._graph_count >= self._most_graphs:
                return self._run_eagerly(shape.inputs)
            shape.graphs[counts] = self._capture(shape.inputs, counts)
        graph, outputs = shape.graphs[counts]
        graph.replay()
        return _copies(outputs)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if torch.cuda.is_current_stream_capturing():  # else it is another thread's
            self._optimizers[optimizer] = _built_in(optimizer)

    def _check_optimizers(self) -> None:
        for optimizer, captured in self._optimizers.items():
            now = _built_in(optimizer)
            if changed := [name for name, value in captured.items() if now.get(name) != value]:
                raise RuntimeError(
                    f"the optimiser's {' and '.join(changed)} changed after the step was captured. Make a "
                    "new CapturedStep; for a schedule, give the optimiser its lr as a tensor on the GPU"
                )

    def _run_eagerly(self, inputs: dict[str, Any]) -> Any:
        """On the stream of the captures, to which autograd ties each parameter's accumulation."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            outputs = self._step(**inputs)
        current.wait_stream(self._stream)
        return _copies(outputs)

    def _capture(self, inputs: dict[str, Any], counts: _Counts | None) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        told = BRIDGE.counting(inputs["attention_mask"], *counts) if counts else nullcontext()
        # A DataLoader's pinning thread may allocate meanwhile, which the default mode takes for an error.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with told, register_optimizer_step_pre_hook(self._note_optimizer), capture:
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, self._step(**inputs))
        self._graph_count += 1
        return graph, outputs
