"""Known faults in which tokens attend to which: wrong masks, and axes that changed places."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bert_parity.parity.core.arrays import Array
from bert_parity.parity.diagnosis.edits import Fault, FittedFault, LayerUnderTest, switched
from bert_parity.parity.diagnosis.faulty_layer import HIDDEN, FaultyLayer, Masking, hide

_CONTEXT = "attention.context"
# A fit has little to go by, since the mask holds until a score passes it. So every round value is tried.
_USUAL_PENALTIES = tuple(-float(value) for value in (*range(10, 101, 10), 200, 500, 1e3, 1e4, 5e4, 1e5, 1e6))


def _masked(detail: str, masking: Masking, padded_only: bool = False) -> Fault:
    return Fault(detail, _CONTEXT, switched(masking=masking), padded_only=padded_only)


def _added(real: float, padding: float) -> Masking:
    return lambda mask, sequence: np.where(mask[sequence], real, padding)


def inverted(_: LayerUnderTest) -> Iterator[Fault]:
    detail = "Attention goes to the padding, and the real tokens are hidden"
    yield _masked(detail, _added(HIDDEN, 0), padded_only=True)


def added(_: LayerUnderTest) -> Iterator[Fault]:
    yield _masked("The 1/0 mask is added to the scores", _added(1, 0))
    yield _masked("1 - mask is added to the scores", _added(0, 1))


def ignored(_: LayerUnderTest) -> Iterator[Fault]:
    yield _masked("Padding is attended to", _added(0, 0))


def causal(_: LayerUnderTest) -> Iterator[Fault]:
    def masking(triangle: Callable[..., np.ndarray], padding_too: bool, mask: np.ndarray, at: int) -> Array:
        return hide(triangle(np.tile(mask[at] | (not padding_too), (mask.shape[1], 1))))

    for triangle, side in ((np.tril, "before"), (np.triu, "after")):
        for padding_too, words in ((True, ""), (False, ", padding included")):
            detail = f"Each token attends only to itself and those {side} it{words}"
            yield _masked(detail, partial(masking, triangle, padding_too))


def as_lengths(_: LayerUnderTest) -> Iterator[Fault]:
    yield _masked(
        "The mask is reduced to a length: the first so many positions are attended to, real or not",
        lambda mask, at: hide(np.arange(mask.shape[1]) < mask[at].sum()),
    )
    yield _masked(
        "The mask is reduced to a length: all positions up to the last real token are attended to",
        lambda mask, at: hide(mask[at, ::-1].cumsum()[::-1] > 0),
    )


def of_another_sequence(under_test: LayerUnderTest) -> Iterator[Fault]:
    heads = np.arange(under_test.config.num_attention_heads)[:, None]
    # From a sequence's index and the batch's size, whose mask it gets: one for all heads, or one for each.
    sources: dict[str, Callable[[int, int], Array]] = {
        "Every sequence gets the mask of the first": lambda at, size: 0,
        "Every sequence gets the mask of the last": lambda at, size: -1,
        "Each sequence gets the mask of the next": lambda at, size: at + 1,
        "Each sequence gets the mask of the one before": lambda at, size: at - 1,
        "The masks are in the reverse order of the sequences": lambda at, size: size - 1 - at,
        "The mask's batch axis lies along the heads: head h gets that of sequence h": lambda at, size: heads,
        "The masks are repeated as [heads, B], and read as [B, heads]": lambda at, size: (
            at * len(heads) + heads
        ),
    }

    def masking(source: Callable[[int, int], Array], mask: np.ndarray, at: int) -> np.ndarray:
        return hide(mask[source(at, len(mask)) % len(mask)])

    for detail, source in sources.items():
        yield _masked(detail, partial(masking, source))


def weak(_: LayerUnderTest) -> Iterator[FittedFault]:
    def at(penalty: float) -> Fault:
        return _masked(f"The mask adds only {penalty:g}, which these scores overcome", _added(0, penalty))

    # At -1 it is a mask that was added as it is.
    yield FittedFault(at, _USUAL_PENALTIES, lambda penalty: penalty <= -2)


def swapped_axes(_: LayerUnderTest) -> Iterator[Fault]:
    # For each mistake, how one sequence's Q, K and V are rearranged, and then its context.
    mistakes = {
        "The heads are joined without being transposed: [heads, S, d] is read as [S, H]": (_same, _unsplit),
        "The heads are split without being transposed: [S, H] is read as [heads, S, d]": (_unjoined, _same),
        "The heads are split and joined without being transposed": (_unjoined, _unsplit),
        "The features are split as [d, heads], not [heads, d]": (_gathered, _scattered),
    }
    for detail, (before, after) in mistakes.items():
        yield Fault(detail, _CONTEXT, switched(attention=partial(_rearranged, before, after)))
    yield Fault("The scores are transposed: K Qᵀ for Q Kᵀ", _CONTEXT, switched(attention=_transposed))
    for penalty in (HIDDEN, -1e4):  # What is left of a padded key's scores depends on it.
        edit = switched(normalise=_softmax_over_queries, masking=_added(0, penalty))
        yield Fault("Softmax runs over the queries, not the keys", _CONTEXT, edit)
    detail = "The batch and sequence axes are swapped: each token attends to its position in other sequences"
    yield Fault(detail, _CONTEXT, switched(attention=_across_the_batch), whole_batch=True)


Rearrange = Callable[[Array, int], Array]  # Of one sequence's [S, H] rows, and the number of heads.


def _rearranged(before: Rearrange, after: Rearrange, layer: FaultyLayer, *qkv: Array) -> Array:
    def each(rearrange: Rearrange, x: Array) -> Array:
        sequences = np.split(x, np.cumsum(layer.lengths)[:-1])
        return np.concatenate([rearrange(rows, layer.heads) for rows in sequences if len(rows)])

    return each(after, replace(layer, attention=None).attend(*(each(before, x) for x in qkv)))


def _same(x: Array, heads: int) -> Array:
    return x


def _unsplit(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).swapaxes(0, 1).reshape(x.shape)


def _unjoined(x: Array, heads: int) -> Array:
    return x.reshape(heads, len(x), -1).swapaxes(0, 1).reshape(x.shape)


def _gathered(x: Array, heads: int) -> Array:
    return x.reshape(len(x), -1, heads).swapaxes(1, 2).reshape(x.shape)


def _scattered(x: Array, heads: int) -> Array:
    return x.reshape(len(x), heads, -1).swapaxes(1, 2).reshape(x.shape)


def _transposed(layer: FaultyLayer, q: Array, k: Array, v: Array) -> Array:
    return replace(layer, attention=None).attend(k, q, v)


def _softmax_over_queries(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-2, keepdims=True))
    return powers / powers.sum(axis=-2, keepdims=True)


def _across_the_batch(layer: FaultyLayer, *qkv: Array) -> Array:
    """With no mask, whose shape would have given the mistake away."""
    batch, length = layer.mask.shape
    if len(qkv[0]) != batch * length:
        return replace(layer, attention=None).attend(*qkv)
    swapped = replace(
        layer,
        attention=None,
        masks=None,
        columns=[np.arange(batch)] * length,
        mask=np.ones((length, batch), bool),
        sequences=range(length),
    )
    context = swapped.attend(*(x.reshape(batch, length, -1).swapaxes(0, 1).reshape(x.shape) for x in qkv))
    return context.reshape(length, batch, -1).swapaxes(0, 1).reshape(context.shape)
