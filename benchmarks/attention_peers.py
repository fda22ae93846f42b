"""Other attention kernels. Each maker returns a step that gives the context and three gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers import flash_attention_split
from benchmarks.workloads import training_step

Step = Callable[[], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Problem:
    """Self-attention over packed [tokens, heads, size] tensors."""

    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    upstream: torch.Tensor
    lengths: np.ndarray
    offsets: torch.Tensor

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def step(self, forward: Callable[..., torch.Tensor]) -> Step:
        return training_step(lambda: forward(*self.qkv), self.qkv, self.upstream)


def flash_attention_2(problem: Problem, dropout: float) -> Step:
    return problem.step(
        lambda q, k, v: flash_attention_split(q, k, v, problem.offsets, problem.longest, dropout)
    )


def flash_attention_4(problem: Problem, dropout: float) -> Step:
    if dropout:
        raise NotImplementedError("it has no dropout")
    from flash_attn.cute import flash_attn_varlen_func

    sizes = {"max_seqlen_q": problem.longest, "max_seqlen_k": problem.longest}
    offsets = {"cu_seqlens_q": problem.offsets, "cu_seqlens_k": problem.offsets}
    return problem.step(lambda q, k, v: flash_attn_varlen_func(q, k, v, **offsets, **sizes)[0])


def dense_cudnn(problem: Problem, dropout: float) -> Step:
    if problem.lengths.min() != problem.longest:
        raise NotImplementedError("it takes equal lengths only")

    def forward(*packed: torch.Tensor) -> torch.Tensor:
        q, k, v = (tensor.unflatten(0, (-1, problem.longest)).transpose(1, 2) for tensor in packed)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            context = torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
        return context.transpose(1, 2).flatten(0, 1)

    return problem.step(forward)


class _CudnnGraph:
    """One graph of nvidia-cudnn-frontend over packed tensors, with the memory bound to it."""

    def __init__(self, problem: Problem, dropout: float):
        import cudnn

        _, heads, size = problem.upstream.shape
        self.cudnn, self.handle = cudnn, cudnn.create_handle()
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        types = cudnn.data_type
        self.graph = cudnn.pygraph(
            io_data_type=types.HALF if problem.upstream.dtype == torch.float16 else types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=self.handle,
        )
        self.bound: dict[Any, torch.Tensor] = {}
        self.shape = len(problem.lengths), heads, problem.longest, size
        self.strides = problem.longest * heads * size, size, heads * size, 1
        self.starts = self.given((problem.offsets.long() * heads * size).view(-1, 1, 1, 1))
        lengths = problem.offsets.diff().view(-1, 1, 1, 1)
        self.options = {"attn_scale": size**-0.5, "use_padding_mask": True}
        self.options |= {"seq_len_q": self.given(lengths), "seq_len_kv": self.given(lengths)}
        if dropout:
            seed, offset = (self.given(torch.full((1, 1, 1, 1), value, device="cuda")) for value in (1, 0))
            self.options["dropout"] = dropout, seed, offset

    def given(self, tensor: torch.Tensor) -> Any:
        node = self.graph.tensor_like(tensor)
        self.bound[node] = tensor
        return node

    def packed(self, tensor: torch.Tensor, output: Any = None) -> Any:
        if output is None:
            node = self.graph.tensor(dim=self.shape, stride=self.strides)
        else:
            node = output.set_output(True).set_dim(self.shape).set_stride(self.strides)
        node.set_ragged_offset(self.starts)
        self.bound[node] = tensor.detach()
        return node

    def build(self) -> Callable[[], Any]:
        self.graph.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(self.graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
        return lambda: self.graph.execute(self.bound, workspace, handle=self.handle)


def packed_cudnn(problem: Problem, dropout: float) -> Step:
    forward, backward = _CudnnGraph(problem, dropout), _CudnnGraph(problem, dropout)
    context, *gradients = (torch.empty_like(problem.upstream) for _ in range(4))
    statistics = torch.empty((*forward.shape[:3], 1), device="cuda")

    q, k, v = map(forward.packed, problem.qkv)
    out, saved = forward.graph.sdpa(q=q, k=k, v=v, generate_stats=True, **forward.options)
    forward.packed(context, out)
    saved.set_output(True).set_data_type(forward.cudnn.data_type.FLOAT)
    forward.bound[saved.set_dim(statistics.shape).set_stride(statistics.stride())] = statistics

    q, k, v, out, d_out = map(backward.packed, (*problem.qkv, context, problem.upstream))
    nodes = backward.graph.sdpa_backward(
        q=q, k=k, v=v, o=out, dO=d_out, stats=backward.given(statistics), **backward.options
    )
    for gradient, node in zip(gradients, nodes, strict=True):
        backward.packed(gradient, node)
    passes = forward.build(), backward.build()

    def step() -> Sequence[torch.Tensor]:
        for run in passes:
            run()
        return context, *gradients

    return step


PEERS = {
    "FlashAttention-2": flash_attention_2,
    "FlashAttention-4": flash_attention_4,
    "cuDNN, dense": dense_cudnn,
    "cuDNN, variable lengths": packed_cudnn,
}
