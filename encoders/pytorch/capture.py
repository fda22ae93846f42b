"""Inference replayed from a CUDA graph, for batches so small that launching kernels is most of the time."""

from __future__ import annotations

from typing import Any

import torch

from bert_parity.encoders.pytorch.bridge import BRIDGE


class Replay:
    """`replay(hidden_states, attention_mask)` is the encoder's last output, without dropout or gradients.

    The result is `output`, which the next call overwrites. The inputs are copied to `hidden_states` and
    `attention_mask`; write to those directly and pass them in to skip the copies. Parameters are read where
    they lay at capture, so updates in place are seen, but moving or replacing one needs a new capture.
    """

    def __init__(
        self, encoder: Any, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None
    ) -> None:
        if not hidden_states.is_cuda:
            raise ValueError(
                f"a CUDA graph needs CUDA tensors, but hidden_states is on {hidden_states.device}"
            )
        if any(module.training for module in encoder.modules()):
            raise ValueError("capture records inference; call eval() on the encoder first")
        # Normal tensors, which can be written to both inside and outside inference mode.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(hidden_states.device):
            self.hidden_states = _own_copy(hidden_states)
            self.attention_mask = None if attention_mask is None else _own_copy(attention_mask)
            # The graph holds addresses. These references keep the memory at them from being reused.
            self._parameters = [parameter.detach() for parameter in encoder.parameters()]
            self._graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                encoder(self.hidden_states, self.attention_mask, False)  # refuses bad arguments
                with BRIDGE.rehearsing():
                    encoder(self.hidden_states, self.attention_mask, False)
            with torch.cuda.graph(self._graph, stream=stream):
                self.output: torch.Tensor = encoder(self.hidden_states, self.attention_mask, False)[-1]

    def __call__(
        self, hidden_states: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        if hidden_states is not self.hidden_states:
            _refill("hidden_states", self.hidden_states, hidden_states)
        if attention_mask is not self.attention_mask:
            _refill("attention_mask", self.attention_mask, attention_mask)
        self._graph.replay()
        return self.output


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _describe(tensor: torch.Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _refill(name: str, target: torch.Tensor | None, source: torch.Tensor | None) -> None:
    if target is None or source is None or source.shape != target.shape or source.dtype != target.dtype:
        raise ValueError(f"{name} is {_describe(source)}, but the graph was captured for {_describe(target)}")
    target.copy_(source.detach() if source.requires_grad else source)
