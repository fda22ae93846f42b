"""The low-precision weights that a model keeps between steps, and how an optimiser finds them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.weights import WeightCopy
from bert_parity.kernels.ops.weights import Copies, Forms
from bert_parity.kernels.replay import repeat

_by_master: weakref.WeakValueDictionary[tuple[int | None, int], WeightCopy] = weakref.WeakValueDictionary()


def copy_of(master: Buffer) -> WeightCopy:
    """The copies that some model keeps of this weight, or none.

    A wrong match, at an address that has changed hands, does no harm: a refresh goes by checksums.
    """
    found = _by_master.get((master.device, master.pointer))
    if found and (found.master.shape, found.master.dtype) == (master.shape, master.dtype):
        return found
    return WeightCopy(master)


class KeptCopies:
    """All the copies of one model. Add them all before the first refresh."""

    made = 0
    """How many of these there have been, which tells an optimiser to look its copies up again."""

    def __init__(self) -> None:
        KeptCopies.made += 1
        self._identity = object()
        self._parts: list[WeightCopy] = []

    def add(
        self,
        ctx: Context,
        masters: Sequence[Buffer],
        forms: Forms,
        bias: Buffer | None = None,
        row_multiple: int = 1,
    ) -> Copies:
        copies = ops.allocate_copies(ctx, masters, forms, kept=True, bias=bias, row_multiple=row_multiple)
        self._parts += copies.parts
        _by_master.update({(ctx.device, part.master.pointer): part for part in copies.parts})
        return copies

    def rounded(self, ctx: Context, masters: Sequence[Buffer], dtype: str, row_multiple: int = 1) -> Buffer:
        found = self.add(ctx, masters, Forms(dtype), row_multiple=row_multiple).rounded
        assert found is not None
        return found

    def refresh(self, ctx: Context) -> None:
        def run(ctx: Context, *_: object) -> list[Buffer]:
            ops.refresh_copies(ctx, self._parts, kept=True)
            return []

        repeat(ctx, run, self._identity, ())
