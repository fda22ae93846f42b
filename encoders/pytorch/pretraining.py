"""MLPerf's pre-training model for PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn

from bert_parity.encoders.core.operation import checked_key
from bert_parity.encoders.pretraining import parameters
from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.encoders.pretraining.model import Options, PreTraining
from bert_parity.encoders.pytorch import memory
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.encoders.pytorch.encoder import compute_dtype_for

# Stock classes, since initialisers and optimiser groups go by type.
_CLASSES = {"table": nn.Embedding, "dense": nn.Linear, "norm": nn.LayerNorm, "bias": nn.Module}


def _holder(module: parameters.Module, config: Any) -> nn.Module:
    holder = nn.Module()
    if module.kind == "table":
        holder = nn.Embedding(module.shape[0], module.shape[1], device="meta")
    elif module.kind == "dense":
        holder = nn.Linear(module.shape[1], module.shape[0], device="meta")
    elif module.kind == "norm":
        holder = nn.LayerNorm(module.shape[0], config.layer_norm_eps, device="meta")
    for name, shape in module.shapes.items():
        values = torch.full(shape, float(name == "weight"))
        if len(shape) == 2:
            values.normal_(std=config.initializer_range)
        holder.register_parameter(name, nn.Parameter(values))
    return holder


def _on_host(x: Any) -> np.ndarray:
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    return (x.float() if x.is_floating_point() else x).numpy(force=True)


class BertForPreTraining(nn.Module):
    """BERT with its masked-LM and next-sentence heads. Its state dict is that of Hugging Face's class.

    The kernels compute in `compute_dtype` if that is set, else in autocast's dtype, else in the parameters'.
    """

    def __init__(self, config: Any, *, compute_dtype: torch.dtype | str | None = None) -> None:
        super().__init__()
        self.config, self.compute_dtype = config, compute_dtype
        self._model = PreTraining(config)
        for module in self._model.modules:
            self._place(module.path, _holder(module, self._model.config))
        decoder = nn.Linear(self._model.config.hidden_size, self._model.config.vocab_size, device="meta")
        decoder.weight, decoder.bias = map(self.get_parameter, parameters.TIED.values())
        self._place("cls.predictions.decoder", decoder)

    def _place(self, path: str, holder: nn.Module) -> None:
        owner: nn.Module = self
        *parents, last = path.split(".")
        for name in parents:
            if name not in owner._modules:
                owner.add_module(name, nn.ModuleList() if name == "layer" else nn.Module())
            owner = owner.get_submodule(name)
        owner.add_module(last, holder)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for module in self._model.modules:
            holder: Any = self
            for name in module.path.split("."):
                holder = holder._modules[name]
            own = holder._parameters
            if type(holder) is not _CLASSES[module.kind] or own.keys() != module.shapes.keys():
                raise TypeError(
                    f"{module.path} has been replaced, wrapped or pruned, which the kernels would ignore"
                )
            tensors |= {f"{module.path}.{name}": tensor for name, tensor in own.items()}
        for second, first in parameters.TIED.items():
            if self.get_parameter(second) is not tensors[first]:
                raise TypeError(f"{second} is no longer {first}; the kernels take one tensor for both")
        return tensors

    @torch.compiler.disable
    def forward(
        self,
        input_ids: Any,
        segment_ids: Any,
        mask: Any,
        masked_lm_labels: Any,
        next_sentence_labels: Any,
        checkpoint_activations: bool = False,
        *,
        dropout_key: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The sum of the two mean losses, the masked-LM accuracy, and how many words were predicted.

        The batch is packed on the host, so arrays and CPU tensors spare a wait for the GPU.
        """
        tensors, key = self._tensors(), None
        if self.training and self._model.has_dropout:
            key = (
                int(torch.randint(2**62, (), device="cpu"))
                if dropout_key is None
                else checked_key(dropout_key)
            )
        dtype = compute_dtype_for(self.compute_dtype, tensors[parameters.WORDS])
        batch = PaddedBatch(
            *map(_on_host, (input_ids, segment_ids, mask, masked_lm_labels, next_sentence_labels))
        )
        return self._model.run(
            BRIDGE, memory, tensors, batch, Options(dtype, key, bool(checkpoint_activations))
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        parameters.adopt_names(state_dict, prefix, torch.equal)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
