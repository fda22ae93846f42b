"""Which rows of a batch the layers compute, and which keys each of them sees."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from bert_parity.encoders.pytorch.bridge import BRIDGE

IGNORED_LABEL = -100


class Reads(NamedTuple):
    """The rows of the last hidden state that something reads even where they are padding."""

    first: bool = False
    every: bool = False
    labels: torch.Tensor | None = None
    """One for each row, which a loss reads unless its label is the ignored one."""

    def with_tokens(self, keep: torch.Tensor) -> torch.Tensor | None:
        """The rows that are read or real: `keep` itself if nothing is read, and None for all."""
        if self.every or (self.labels is not None and self.labels.numel() != keep.numel()):
            return None
        rows = keep
        if self.labels is not None:
            rows = rows | (self.labels.to(keep.device).reshape(keep.shape) != IGNORED_LABEL)
        if self.first:
            rows = torch.cat([torch.ones_like(keep[:, :1]), rows[:, 1:]], dim=1)
        return rows


class Layout(NamedTuple):
    """How the layers take a [B, S, H] batch. With no field set, it is B whole sequences."""

    computed: torch.Tensor | None = None
    """bool [B, S]: the rows to pack."""
    key_bias: torch.Tensor | None = None
    """[B, 1, 1, S], by position among a sequence's computed rows: hides those that are padding."""
    offsets: torch.Tensor | None = None
    """Where the samples of a flattened batch start, and where the last ends."""


def padded_layout(keep: torch.Tensor, reads: Reads, attention: str) -> Layout:
    """A padded row that is read is computed as a query, and stays hidden as a key."""
    computed = reads.with_tokens(keep)
    if computed is keep or (computed is not None and BRIDGE.can_wait(keep) and torch.equal(computed, keep)):
        return Layout(keep)
    # In a sequence with no token, eager attention averages over all the padding, and the others give zeros.
    hidden = torch.finfo(torch.float32).min if attention == "eager" else -torch.inf
    if computed is not None:
        if attention == "eager":
            computed = computed | ~keep.any(1, keepdim=True)
        keep = keep.gather(1, (~computed).to(torch.uint8).argsort(dim=1, stable=True))
    return Layout(computed, torch.where(keep, 0.0, hidden)[:, None, None, :])


def follows_columns(position_ids: torch.Tensor, layout: Layout, shape: tuple[int, ...]) -> bool:
    """Whether within each sample, positions are as far apart as their columns. Rotations need no more."""
    if position_ids.shape not in (shape, (1, shape[1])) or not BRIDGE.can_wait(position_ids):
        return False
    shifts = (position_ids - torch.arange(shape[1], device=position_ids.device)).expand(shape)
    if layout.offsets is not None:
        changes = shifts.flatten().diff().nonzero()[:, 0] + 1
        return bool(torch.isin(changes, layout.offsets.to(changes)).all())
    if layout.computed is None:
        return bool((shifts == shifts[:, :1]).all())
    computed = layout.computed.to(shifts.device)
    first = shifts.gather(1, computed.to(torch.uint8).argmax(1, keepdim=True))
    return bool(((shifts == first) | ~computed).all())


def offsets_at_gaps(position_ids: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Stock's masks start a sample wherever a position is not one more than the last."""
    positions = position_ids.expand(shape)
    return _offsets(positions.diff(prepend=positions[:, :1]) != 1)


def flash_offsets(arguments: dict[str, Any], shape: tuple[int, ...]) -> torch.Tensor | None:
    """Flash attention takes the boundaries it is given, or else starts a sample at each lowest position."""
    given = [
        arguments.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    ]
    if all(value is not None for value in given):
        return given[0]
    positions = arguments.get("position_ids")
    if positions is None or shape[0] != 1:
        return None
    starts = positions == positions.min()
    starts[..., 0] = True
    return _offsets(starts)


def _offsets(starts: torch.Tensor) -> torch.Tensor:
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]
