"""How a layer differs from BERT's, in the terms of the fused layer."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.fixtures.model.architecture import Architecture
from bert_parity.kernels.core.positions import rotary_frequencies

# T5's buckets as MPNet has them: one for each distance below 8, then steps of about sqrt(2).
BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


class LayerForm(NamedTuple):
    """Exported programs hold these fields in this order, so a new one goes last. The defaults are BERT's.

    Absent biases need no field: their tensors are None.
    """

    attention_norm: str = "post"
    """Where the block's norm is: "post", "pre" or "none", as in `NormOrder`."""
    ffn_norm: str = "post"
    gated: bool = False
    """The first feed-forward weight holds gates and then ups."""
    window: int | None = None
    frequencies: tuple[float, ...] = ()
    """Of rotary positions, for each pair of a head's features."""
    bucket_starts: tuple[int, ...] = ()
    """Of the relative bias, if there is one."""
    without_dropout: tuple[str, ...] = ()
    """The sites that have none."""

    @property
    def needs_positions(self) -> bool:
        return self.window is not None or bool(self.frequencies or self.bucket_starts)


BERT_FORM = LayerForm()


def form_of(architecture: Architecture, index: int, head_size: int) -> LayerForm:
    layer = architecture.at(index)
    return LayerForm(
        attention_norm=layer.attention.order.value,
        ffn_norm=layer.feed_forward.order.value,
        gated=layer.is_gated,
        window=layer.window,
        frequencies=rotary_frequencies(head_size, layer.rotary_theta) if layer.rotary_theta else (),
        bucket_starts=BUCKET_STARTS if layer.relative_bias else (),
        without_dropout=layer.without_dropout,
    )
