"""Models and batches, as fixtures and as PyTorch tensors on the card."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bert_parity.fixtures import BertConfig, Fixture, generate_fixture, match_parameters, wikipedia_lengths

BATCH, LENGTH, DROPOUT = 56, 512, 0.1
WIDTHS = {"large": 1024, "base": 768}


def lengths_of(kind: str, batch: int = BATCH) -> np.ndarray:
    return np.full(batch, LENGTH) if kind == "full" else wikipedia_lengths(batch, seed=0)


def describe(kind: str) -> str:
    return f"{BATCH} x {LENGTH}, {'full' if kind == 'full' else 'Wikipedia'}"


def model_config(model: str, layers: int = 1) -> BertConfig:
    width = WIDTHS[model]
    return BertConfig(30522, width, layers, width // 64, 4 * width, "gelu_erf", DROPOUT, DROPOUT)


def model_fixture(model: str, lengths: Sequence[int] | np.ndarray, layers: int = 1) -> Fixture:
    return generate_fixture(model_config(model, layers), [int(length) for length in lengths])


def offsets_of(lengths: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device="cuda")


def random(dtype: str, *shape: int, scale: float = 1.0, gradient: bool = False) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(getattr(torch, dtype)).requires_grad_(gradient)


def loaded(module: Any, fixture: Fixture, dtype: str) -> Any:
    """`module` on the card, with the fixture's weights."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    arrays = match_parameters(shapes, fixture.config, "torch").from_canonical(fixture.weights)
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return module.to("cuda", getattr(torch, dtype))


class Batch:
    """A fixture's input and upstream gradient, padded and packed."""

    def __init__(self, fixture: Fixture, dtype: str):
        self.mask = torch.tensor(fixture.mask, device="cuda")
        self.keep = self.mask.bool()
        self.is_full = bool(fixture.mask.all())
        self.offsets, self.longest = offsets_of(fixture.lengths), int(fixture.lengths.max())
        self.padded, self.padded_gradient = (
            torch.tensor(array, device="cuda").to(getattr(torch, dtype))
            for array in (fixture.hidden_states, fixture.output_gradient)
        )
        self.packed, self.packed_gradient = self.padded[self.keep], self.padded_gradient[self.keep]
        self.padded.requires_grad_()
        self.packed.requires_grad_()

    def real_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dim() == 2 else tensor[self.keep]


def training_step(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], upstream: torch.Tensor
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Forward and backward. Returns the output, then the gradients of `inputs`."""

    def step() -> tuple[torch.Tensor, ...]:
        output = forward()
        # Waking autograd's thread can take as long as a small layer's backward pass. A model pays that once.
        with torch.autograd.set_multithreading_enabled(False):
            return output.detach(), *torch.autograd.grad(output, inputs, upstream)

    return step
