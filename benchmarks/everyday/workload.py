"""The models, batches and texts of the everyday jobs."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

VOCABULARY = 30522
SIZES = {  # width, layers, heads
    "MiniLM-L6": (384, 6, 12),
    "BERT-base": (768, 12, 12),
    "MPNet-base": (768, 12, 12),
    "ModernBERT-base": (768, 22, 12),
    "tiny": (64, 2, 2),
}
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_SYLLABLES = [consonant + vowel for consonant in "bdgklmnp" for vowel in "aeio"]
_WORDS = ["".join(word) for word in itertools.product(_SYLLABLES, repeat=3)][
    : VOCABULARY - len(_SPECIAL_TOKENS)
]

Batch = dict[str, torch.Tensor]


def tokenizer() -> Any:
    """Each word of `Workload.texts` is one token."""
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate([*_SPECIAL_TOKENS, *_WORDS])})


class Workload(NamedTuple):
    size: str
    sequences: int
    cap: int
    """The longest that a sequence can be."""
    device: str = "cuda"

    def __str__(self) -> str:
        return f"{self.size}, {self.sequences} x up to {self.cap}"

    def model(self, cls: Any, **fields: Any) -> Any:
        width, layers, heads = SIZES[self.size]
        sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
        usual = {"vocab_size": VOCABULARY, "intermediate_size": 4 * width, "attn_implementation": "sdpa"}
        config = cls.config_class(**sizes | usual | fields)
        with torch.device(self.device):
            return cls(config)

    def lengths(self, random: np.random.Generator) -> np.ndarray:
        """Gamma-distributed, and a third of the cap on average."""
        return random.gamma(3, self.cap / 9, self.sequences).clip(4, self.cap).astype(int)

    def batch(self, seed: int, to_cap: bool = False, labelled: bool = False) -> Batch:
        """On the device, padded to its longest sequence or to the cap."""
        random = np.random.default_rng(seed)
        lengths = self.lengths(random)
        mask = np.arange(self.cap) < lengths[:, None]
        ids = random.integers(len(_SPECIAL_TOKENS), VOCABULARY, mask.shape) * mask
        arrays = {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": mask.astype(np.int64)}
        arrays = {name: x[:, : self.cap if to_cap else lengths.max()].copy() for name, x in arrays.items()}
        if labelled:
            arrays["labels"] = random.integers(2, size=self.sequences)
        return {name: torch.tensor(x, device=self.device) for name, x in arrays.items()}

    def texts(self, seed: int) -> list[str]:
        """One batch of them. The lengths count the two tokens that the tokenizer adds."""
        random = np.random.default_rng(seed)
        return [
            " ".join(_WORDS[at] for at in random.integers(len(_WORDS), size=length - 2))
            for length in self.lengths(random)
        ]
