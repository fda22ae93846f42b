"""The fused BERT encoder for Paddle, in dynamic and static graphs."""

# Paddle 2.6 carries half a zlib of its own. If it loads the system's first, the two get mixed, and importing
# SciPy or CuPy then crashes.
import zlib  # noqa: F401

from bert_parity.encoders.compat.old_pickles import register_old_names
from bert_parity.encoders.paddle.encoder import BertEncoder, BertLayer, NewBertEncoder
from bert_parity.encoders.paddle.lamb import Lamb
from bert_parity.encoders.paddle.multihead import EncdecMultiheadAttn, SelfMultiheadAttn, multi_head_attention
from bert_parity.encoders.paddle.pretraining import BertForPreTraining
from bert_parity.encoders.paddle.transformer import fuse_transformer, unfuse_transformer
from bert_parity.fixtures.model.config import BertConfig

__all__ = [
    "BertConfig",
    "BertEncoder",
    "BertForPreTraining",
    "BertLayer",
    "EncdecMultiheadAttn",
    "Lamb",
    "NewBertEncoder",
    "SelfMultiheadAttn",
    "fuse_transformer",
    "multi_head_attention",
    "unfuse_transformer",
]

register_old_names()
