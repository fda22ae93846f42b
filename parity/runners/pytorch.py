"""PyTorch, and its built-in targets."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.fixtures.model.precision import BFLOAT16
from bert_parity.parity.core.dropout_trial import block_rates
from bert_parity.parity.runners.framework import (
    Framework,
    MaskSeen,
    Module,
    Tensor,
    forward_owner,
    keeps_its_dtype,
)
from bert_parity.parity.runners.torch_dropout import WatchedDropout, WithoutDropout

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    # The function itself would let inference take the fast path, whose GELU on a GPU is the tanh form.
    "gelu_erf": partial(functional.gelu, approximate="none"),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "swish": functional.silu,
}


class Adapter(Framework):
    name = "torch"
    module_type = torch.nn.Module
    stock_prefix = "torch.nn."
    functional = functional

    @property
    def _device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def describe(self) -> tuple[str, str, bool]:
        if not self.on_gpu:
            return str(torch.__version__), "cpu", False
        return (
            str(torch.__version__),
            torch.cuda.get_device_name(),
            torch.backends.cuda.matmul.fp32_precision == "tf32",
        )

    @contextlib.contextmanager
    def prepared(self, seed: int) -> Iterator[None]:
        # TF32 is off unless the user's code turns it on, and that is then a fault to report.
        with torch.random.fork_rng([torch.cuda.current_device()] if self.on_gpu else []):
            torch.manual_seed(seed % 2**63)
            yield

    def require_own_kernels(self, dtype: str) -> None:
        """PyTorch has every dtype on every device, and raises an error on a card that it does not know."""

    def convert(self, model: Module, dtype: str) -> None:
        kept = [
            (module, name, buffer.to(self._device))
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_complex() or keeps_its_dtype(name, dtype)
        ]
        model.to(self._device, getattr(torch, dtype))
        for module, name, buffer in kept:
            setattr(module, name, buffer)

    def children(self, module: Module) -> dict[str, Module]:
        return dict(module._modules.items())

    @staticmethod
    def is_tracing() -> bool:
        return torch.compiler.is_compiling()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_nested

    def tensor(self, array: np.ndarray, differentiable: bool = False) -> Tensor:
        if array.dtype == BFLOAT16.stored:
            tensor = torch.tensor(array.view(np.int16), device=self._device).view(torch.bfloat16)
        else:
            tensor = torch.tensor(array, device=self._device)
        return tensor.requires_grad_(differentiable)

    def array(self, tensor: Tensor) -> np.ndarray:
        host = tensor.detach().to("cpu", copy=True)
        return (
            host.view(torch.int16).numpy().view(BFLOAT16.stored)
            if host.dtype == torch.bfloat16
            else host.numpy()
        )

    def permuted(self, tensor: Tensor, axes: list[int]) -> Tensor:
        return tensor.permute(axes)

    def assign(self, parameter: Tensor, array: np.ndarray) -> None:
        with torch.no_grad():
            parameter.copy_(self.tensor(array))

    def is_differentiable(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def copied(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def buffers(self, module: Module) -> Iterator[tuple[str, Tensor, bool]]:
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield name, buffer, name not in module._non_persistent_buffers_set

    def stores_transposed(self, module: Module) -> bool | None:
        if type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers."):
            return True
        nn = torch.nn
        known = nn.Linear | nn.Embedding | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase
        return False if isinstance(module, known) else None

    def is_recurrent(self, module: Module) -> bool:
        return isinstance(module, torch.nn.RNNBase)

    def table_rows(self, module: Module) -> int | None:
        return module.num_embeddings if isinstance(module, torch.nn.Embedding) else None

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        torch.autograd.backward(outputs, gradients)

    def gradient(self, parameter: Tensor) -> np.ndarray | None:
        return None if parameter.grad is None else self.array(parameter.grad.to_dense())

    def clear_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None

    @contextlib.contextmanager
    def running(self, gradients: bool) -> Iterator[None]:
        with torch.set_grad_enabled(gradients), _compiling_without_limit():
            yield

    @contextlib.contextmanager
    def fast_paths_disabled(self) -> Iterator[None]:
        enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(enabled)

    def kept_in_float64(self) -> AbstractContextManager[Any]:
        return _KeptInFloat64()

    def dropout_disabled(self, spares_fused: bool = False) -> AbstractContextManager[Any]:
        return WithoutDropout(spares_fused)

    def dropout_watched(self, seen: MaskSeen) -> AbstractContextManager[Any]:
        return WatchedDropout(seen)

    def stock_call(self, model: Module) -> tuple[str, Callable[[Tensor, Tensor], Any]] | None:
        owner = forward_owner(getattr(model, "_orig_mod", model))  # Inside torch.compile.
        if owner.__module__.startswith("transformers."):
            return "additive", lambda hidden, mask: model(hidden, attention_mask=mask)
        if owner not in (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer):
            return None
        attention = next((item for item in model.modules() if hasattr(item, "batch_first")), None)
        if attention is None or attention.batch_first:
            return "padding", lambda hidden, mask: model(hidden, src_key_padding_mask=mask)

        def time_major(hidden: Tensor, mask: Tensor) -> Tensor:
            return model(hidden.transpose(0, 1), src_key_padding_mask=mask).transpose(0, 1)

        return "padding", time_major


def _compiling_without_limit() -> AbstractContextManager[Any]:
    """Past its limits the compiler runs the plain code, which would then be checked in place of its own."""
    if (compiler := sys.modules.get("torch._dynamo")) is None:
        return contextlib.nullcontext()
    return compiler.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


class _KeptInFloat64(TorchFunctionMode):
    """Models widen to float32 for a softmax or a norm, which in float64 narrows, and turns masks to -inf.

    An operation that touches no float64 is left alone: buckets of positions must not round another way.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = (*args, *kwargs.values())
        if name == "view" or not any(_holds(item, torch.float64) for item in given):
            return func(*args, **kwargs)
        if name == "float":
            return args[0]
        in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        if in_place and args and not _holds(args[0], torch.float64):
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{key: _widened(item) for key, item in kwargs.items()})


def _holds(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == dtype


def _widened(value: Any) -> Any:
    if value is torch.float32:
        return torch.float64
    return value.double() if _holds(value, torch.float32) else value


def fused_encoder(config: BertConfig, dtype: str, compute_dtype: str | None = None) -> Module:
    from bert_parity.encoders.pytorch import BertEncoder

    return BertEncoder(config, compute_dtype=compute_dtype)


def stock_encoder(config: BertConfig, dtype: str) -> Module:
    layer = torch.nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        config.hidden_dropout_prob,
        _ACTIVATIONS[config.hidden_act],
        config.layer_norm_eps,
        batch_first=True,
    )
    layer.self_attn.dropout, layer.dropout.p = config.attention_probs_dropout_prob, 0.0
    layer.dropout1.p, layer.dropout2.p = block_rates(config)
    encoder = torch.nn.TransformerEncoder(layer, config.num_hidden_layers, enable_nested_tensor=False)
    for index, owner in enumerate(architecture_of(config).owners):
        encoder.layers[index] = encoder.layers[owner]
    return encoder
