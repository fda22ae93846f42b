"""The modules that can be checked, and the built-in targets."""

from bert_parity.parity.replacements.apex import EncdecAttention, SelfAttention
from bert_parity.parity.replacements.ascend import NpuAttention
from bert_parity.parity.replacements.decoder import Decoder
from bert_parity.parity.replacements.replacement import Replacement

REPLACEMENTS: dict[str, type[Replacement]] = {
    subject.name: subject for subject in (SelfAttention, EncdecAttention, NpuAttention, Decoder)
}

# Name: (framework, whether it is the plain reference).
TARGETS = {
    "torch-fused": ("torch", False),
    "paddle-fused": ("paddle", False),
    "torch-stock": ("torch", True),
    "paddle-stock": ("paddle", True),
}
