"""The training-mode calls of a model that draws its own dropout masks, as runner and verdict both see them.

A trial's runs are: one in evaluation mode; two that are observed, with the masks that could be recovered;
and, unless those are all of them, `DRAWS` more for statistics.
"""

from dataclasses import dataclass

import numpy as np

from bert_parity.fixtures.model.architecture import Architecture, Role
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.fixtures.scenarios.batches import rearranged
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.tensors import BACKWARD, EMBEDDINGS, FORWARD, Key

DRAWS = 48
EVALUATION, FIRST_CALL, SECOND_CALL = "evaluation", "first", "second"

# Sites besides those of the blocks. BERT has no dropout on the activation, but the frameworks' layers do.
ATTENTION, ACTIVATION, EMBEDDING = "attention", "activation", "embeddings"

# A mask is [B, S, width] or [B, heads, S, S]: 1 where kept, 0 where dropped, and this where it is not known.
UNKNOWN = -1

_MOST_ROWS = 512

Site = tuple[int, str]  # A layer, and the name of a site in it.
EMBEDDING_SITE = EMBEDDINGS, EMBEDDING


@dataclass(frozen=True)
class Trial:
    name: str
    hidden_rate: float
    attention_rate: float

    def case(self, call: str | int) -> str:
        return f"dropout-{self.name}-{call}"

    def rate(self, site: str) -> float:
        return {ATTENTION: self.attention_rate, ACTIVATION: 0.0}.get(site, self.hidden_rate)


def trials(rate: float) -> tuple[Trial, Trial]:
    """The one that was asked for, and one whose two rates differ."""
    return Trial("equal", rate, rate), Trial("unequal", rate, rate + 0.2 if rate < 0.5 else rate - 0.2)


def trial_batch(fixture: Fixture) -> Fixture:
    """The fixture's batch, or of a large one its first few sequences that have tokens."""
    plain, (batch, length) = fixture.with_call(PLAIN), fixture.mask.shape
    if batch * length <= _MOST_ROWS:
        return plain
    return rearranged(
        plain, np.flatnonzero(fixture.lengths)[: max(2, _MOST_ROWS // length)], np.arange(length), None
    )


def site_names(architecture: Architecture) -> list[str]:
    """Those of one layer, in the order in which they are reached."""
    names = (ATTENTION, *(block.dropout for block in architecture.blocks))
    return [name for name in names if name not in architecture.without_dropout]


def block_rates(config: BertConfig) -> list[float]:
    """The rate after each block's projection."""
    architecture = architecture_of(config)
    return [
        config.hidden_dropout_prob * (block.dropout in site_names(architecture))
        for block in architecture.blocks
    ]


def has_embedding_site(fixture: Fixture) -> bool:
    """Whether a whole model drops its embeddings' output at the hidden rate. Not every family does."""
    return not fixture.architecture.embedding_projection and not hasattr(fixture.config, "embedding_dropout")


def mask_key(site: Site) -> Key:
    return Key(site[0], FORWARD, "embeddings.dropout" if site[0] == EMBEDDINGS else f"dropout.{site[1]}")


def scaling_roles(architecture: Architecture) -> tuple[Role, ...]:
    """The modules whose weight scales what a site drops: V, and each block's projection."""
    return (architecture.attention.inputs[-1], *(block.projection for block in architecture.blocks))


def sensitivity_key(layer: int, role: Role) -> Key:
    """Of the sum of weight times gradient, where the loss is half the squared effect of dropout.

    A backward pass that has forward's masks finds that a larger weight makes that effect larger.
    """
    return Key(layer, BACKWARD, role.weight)


def real_only(keep: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A mask of either shape, with `UNKNOWN` for the padding."""
    real = mask == 1
    known = real[:, :, None] if keep.ndim == 3 else real[:, None, :, None] & real[:, None, None, :]
    return np.where(known, keep, UNKNOWN).astype(np.int8)
