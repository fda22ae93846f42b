"""The fused BERT encoder for PyTorch."""

from bert_parity.encoders.pytorch.encoder import BertEncoder, BertLayer
from bert_parity.fixtures.config import BertConfig

__all__ = ["BertConfig", "BertEncoder", "BertLayer"]
