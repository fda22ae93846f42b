"""MLPerf's pre-training model for Paddle's dynamic graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from bert_parity.encoders.paddle import health, memory
from bert_parity.encoders.paddle.backward import start_by_ourselves
from bert_parity.encoders.paddle.bridge import BRIDGE, unconverted
from bert_parity.encoders.paddle.encoder import compute_dtype_for
from bert_parity.encoders.paddle.parameters import Holder, HostNormal, LayerNorm
from bert_parity.encoders.pretraining import parameters
from bert_parity.encoders.pretraining.batch import PaddedBatch
from bert_parity.encoders.pretraining.model import Options, PreTraining


def _on_host(x: Any) -> np.ndarray:
    return memory.to_numpy(x) if isinstance(x, paddle.Tensor) else np.asarray(x)


class BertForPreTraining(nn.Layer):
    """BERT with its masked-LM and next-sentence heads. It needs none of Paddle's kernels.

    Its state dict is that of the PyTorch class, so its dense weights are [out, in]. The kernels compute in
    `compute_dtype` if that is set, else in `auto_cast`'s dtype, else in float32.
    """

    def __init__(self, config: Any, *, compute_dtype: Any = None) -> None:
        super().__init__()
        if not paddle.in_dynamic_mode():
            raise RuntimeError("BertForPreTraining runs in the dynamic graph only")
        self.config, self.compute_dtype = config, compute_dtype
        self._model = PreTraining(config)
        deviation = self._model.config.initializer_range
        for module in self._model.modules:
            holder = self._holder(module.path)
            for name, shape in module.shapes.items():
                start = HostNormal(0.0, deviation) if len(shape) == 2 else HostNormal(name == "weight", 0.0)
                holder.add_parameter(
                    name, holder.create_parameter(list(shape), None, "float32", name == "bias", start)
                )
        for second, first in parameters.TIED.items():
            path, _, name = second.rpartition(".")
            self._holder(path).add_parameter(name, self._tensor(first))

    def _holder(self, path: str) -> Any:
        owner: Any = self
        for name in path.split("."):
            if name not in owner._sub_layers:
                kind = LayerNorm("layer_norm") if name == "LayerNorm" else Holder(name)
                owner.add_sublayer(name, nn.LayerList() if name == "layer" else kind)
            owner = owner._sub_layers[name]
        return owner

    def _tensor(self, name: str) -> Any:
        path, _, last = name.rpartition(".")
        if not isinstance(holder := self._holder(path), Holder):
            raise TypeError(f"{path} has been replaced or wrapped, which the kernels would ignore")
        return holder._parameters[last]

    @unconverted
    def forward(
        self,
        input_ids: Any,
        segment_ids: Any,
        mask: Any,
        masked_lm_labels: Any,
        next_sentence_labels: Any,
        checkpoint_activations: bool = False,
        dropout_key: int | None = None,
    ) -> tuple[Any, Any, Any]:
        """The sum of the two mean losses, the masked-LM accuracy, and how many words were predicted.

        The batch is packed on the host, so arrays and CPU tensors spare a wait for the GPU.
        """
        if not paddle.in_dynamic_mode():
            raise RuntimeError("BertForPreTraining runs in the dynamic graph only")
        tensors = {name: self._tensor(name) for name in self._model.shapes}
        for second, first in parameters.TIED.items():
            if self._tensor(second) is not tensors[first]:
                raise TypeError(f"{second} is no longer {first}; the kernels take one tensor for both")
        words, drops = tensors[parameters.WORDS], self.training and self._model.has_dropout
        key = BRIDGE.dropout_key(words, dropout_key) if drops else None
        options = Options(compute_dtype_for(self.compute_dtype, words), key, bool(checkpoint_activations))
        batch = PaddedBatch(
            *map(_on_host, (input_ids, segment_ids, mask, masked_lm_labels, next_sentence_labels))
        )
        loss, accuracy, count = self._model.run(BRIDGE, memory, tensors, batch, options)
        if health.kernel_problem():
            start_by_ourselves(loss, list(tensors.values()))
        return loss, accuracy, count

    def set_state_dict(self, state_dict: Mapping[str, Any], use_structured_name: bool = True) -> Any:
        state = dict(state_dict)
        if use_structured_name:
            parameters.adopt_names(state, "", lambda a, b: np.array_equal(_on_host(a), _on_host(b)))
        return super().set_state_dict(state, use_structured_name)

    set_dict = load_dict = set_state_dict
