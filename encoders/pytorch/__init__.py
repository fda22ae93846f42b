"""The fused BERT encoder for PyTorch."""

from typing import TypeVar

import torch

from bert_parity.encoders.compat.old_pickles import register_old_names
from bert_parity.encoders.pytorch.captured_step import CapturedStep
from bert_parity.encoders.pytorch.encoder import BertEncoder, BertLayer
from bert_parity.encoders.pytorch.lamb import Lamb
from bert_parity.encoders.pytorch.multihead import (
    EncdecMultiheadAttn,
    SelfMultiheadAttn,
    multi_head_attention,
)
from bert_parity.encoders.pytorch.pretraining import BertForPreTraining
from bert_parity.fixtures.model.config import BertConfig

__all__ = [
    "BertConfig",
    "BertEncoder",
    "BertForPreTraining",
    "BertLayer",
    "CapturedStep",
    "EncdecMultiheadAttn",
    "Lamb",
    "SelfMultiheadAttn",
    "fuse_hugging_face",
    "multi_head_attention",
    "unfuse_hugging_face",
]

register_old_names()

_Model = TypeVar("_Model", bound=torch.nn.Module)


def fuse_hugging_face(
    model: _Model, *, compute_dtype: torch.dtype | str | None = None, compute_padding: bool = False
) -> _Model:
    """Make a Hugging Face model of BERT's or another known family run on the fused kernels, in place.

    It keeps its parameters and their names. Whatever in it is not stock keeps running on its own modules,
    with a notice. Padded rows that the model's own heads do not read become zeros, unless `compute_padding`
    spends the time to give them their stock values.
    """
    from bert_parity.encoders.pytorch import huggingface  # the one package that needs `transformers`

    huggingface.fuse(model, compute_dtype, compute_padding)
    return model


def unfuse_hugging_face(model: _Model) -> _Model:
    """Give a fused model its stock classes back, in place, as an exporter needs them."""
    from bert_parity.encoders.pytorch import huggingface

    huggingface.unfuse(model)
    return model
