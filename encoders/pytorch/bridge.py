"""Running an `Operation` as one node of PyTorch's autograd."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bert_parity.encoders.core.operation import Bridge, Operation, checked_key
from bert_parity.encoders.core.parameters import ParameterGroup
from bert_parity.encoders.core.passes import run_backward, run_forward
from bert_parity.encoders.pytorch import custom_ops, memory
from bert_parity.encoders.pytorch.memory import DTYPE_NAMES, buffer_of, context_on, dtype_name, group_of

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class FusedOperation(torch.autograd.Function):
    """The eager node. It skips the dispatcher, which costs more than a small layer's kernels."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, key: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        outputs = run_forward(memory, operation, inputs, key, save=True)
        ctx.operation = operation
        ctx.set_materialize_grads(not operation.takes_absent_gradients)
        # Saving a key tensor lets autograd notice if it is overwritten before backward.
        ctx.key, key_tensor = (None, key) if isinstance(key, torch.Tensor) else (key, None)
        needed = ctx.needs_input_grad[2:]
        ctx.wanted = [DTYPE_NAMES[x.dtype] if need else None for x, need in zip(inputs, needed, strict=True)]
        ctx.save_for_backward(key_tensor, *operation.to_save(inputs, outputs))
        if operation.differentiable < operation.results:
            ctx.mark_non_differentiable(*outputs[operation.differentiable : operation.results])
        return tuple(outputs[: operation.results])

    @staticmethod
    def backward(ctx: Any, *d_results: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the fused kernels have no second derivative; do not pass create_graph=True")
        operation, wanted, count = ctx.operation, ctx.wanted, len(ctx.wanted)
        key, *kept = ctx.saved_tensors
        key = ctx.key if key is None else key
        return (
            None,
            None,
            *run_backward(memory, operation, kept[:count], kept[count:], d_results, key, wanted),
        )


def _needs_gradient(inputs: Sequence[torch.Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                return True
    return False


class TorchBridge(Bridge):
    def __init__(self) -> None:
        self._thread = threading.local()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Take the path of a graph capture, so that its kernels are loaded before one begins."""
        self._thread.rehearsing = True
        try:
            yield
        finally:
            self._thread.rehearsing = False

    def apply(self, operation: Operation, inputs: Sequence[Any], key: Any = None) -> Sequence[torch.Tensor]:
        save = operation.differentiable > 0 and _needs_gradient(inputs)
        if torch.compiler.is_compiling():
            if isinstance(key, int):
                key = torch.full((1,), key, dtype=torch.int64, device=inputs[0].device)
            return custom_ops.apply(operation, inputs, key, save)
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot see the fused kernels; use torch.compile or torch.export"
            )
        if save:
            return FusedOperation.apply(operation, key, *inputs)
        return run_forward(memory, operation, inputs, key, save=False)

    def join(self, groups: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        return [torch.cat(list(group)) for group in groups]

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    def parameter_group(self, tensors: Sequence[torch.Tensor]) -> ParameterGroup | None:
        return group_of(tensors)

    def wanted(self, tensors: Sequence[torch.Tensor]) -> tuple[bool, ...]:
        flags = tuple(map(_REQUIRES_GRAD, tensors)) if torch.is_grad_enabled() else ()
        return flags if any(flags) else ()

    @contextmanager
    def counting(self, mask: torch.Tensor, tokens: int, left_padded: bool) -> Iterator[None]:
        """Tell a capture what it cannot read from this mask, for as long as nothing writes to it."""
        self._thread.counted = mask, mask._version, (tokens, left_padded)
        try:
            yield
        finally:
            self._thread.counted = None

    def counted_tokens(self, mask: torch.Tensor | None) -> tuple[int, int] | None:
        if torch.compiler.is_compiling() or mask is None or not getattr(self._thread, "counted", None):
            return None
        counted, version, counts = self._thread.counted
        return counts if mask is counted and mask._version == version else None

    def dtype(self, tensor: torch.Tensor) -> str:
        return dtype_name(tensor.dtype)

    def can_wait(self, like: torch.Tensor) -> bool:
        if torch.compiler.is_compiling() or getattr(self._thread, "rehearsing", False):
            return False
        return not (like.is_cuda and torch.cuda.is_current_stream_capturing())

    def read(self, tensor: torch.Tensor) -> np.ndarray | None:
        if not self.can_wait(tensor):
            return None
        buffer = buffer_of(tensor.contiguous())
        return context_on(buffer.device).download(buffer)

    def compute_dtype(self, tensor: torch.Tensor) -> str:
        kind = "cuda" if tensor.is_cuda else "cpu"
        return dtype_name(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype)

    def dropout_key(self, like: torch.Tensor, given: Any = None) -> int | torch.Tensor:
        if given is None:
            # Drawn on the device, so that each replay of a CUDA graph draws anew.
            return torch.randint(2**62, (1,), device=like.device)
        return (
            given if isinstance(given, torch.Tensor) or torch.compiler.is_compiling() else checked_key(given)
        )

    def check_mask_later(self, counts: torch.Tensor) -> None:
        if counts.is_cuda:
            clear = (counts[3] == 0) & ((counts[1] > 0) ^ (counts[2] > 0))
            torch._assert_async(clear, "a float attention_mask is ambiguous here; pass a bool or integer one")


BRIDGE = TorchBridge()
