"""The scenarios, as batches of a model's own inputs."""

from dataclasses import dataclass, replace

import numpy as np

from bert_parity.fixtures.scenarios import draws
from bert_parity.fixtures.scenarios.call import PLAIN, Call
from bert_parity.fixtures.scenarios.plans import ALL, OWN, Plan, Sizes, plans_for, split_names
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import STIRRED
from bert_parity.parity.generic.arguments import IDS, POSITIONS, TYPES, role_of
from bert_parity.parity.generic.batch import Batch, is_float

LARGE_MODEL = 2**24  # Parameters.

_MOST_PRODUCTS = 2**33  # Tokens times parameters, in a scenario that has a backward pass.
_LOUD = 8.0  # A factor on float inputs, which squares in attention's scores.


@dataclass(frozen=True)
class Trial:
    """One batch, and how it is run.

    Attributes:
        other: The batch of the other call, if `call` has one.
        needs: An optional input, without an argument for which a model is not given this trial.
    """

    name: str
    batch: Batch
    backward: bool
    stirred: bool = False
    call: Call = PLAIN
    other: Batch | None = None
    needs: str | None = None

    @property
    def scenario(self) -> str:
        return OWN if self.name == STIRRED else self.name


def trials_for(
    batch: Batch, settings: Settings, parameters: int, stirred: bool, backward: bool
) -> list[Trial]:
    """The check's own batch first. With `stirred`, all that follow it run on the stirred weights."""
    own = Trial(OWN, batch, backward, call=Call(training=settings.dropout is not None))
    trials = [own, replace(own, name=STIRRED, stirred=True)][: 1 + stirred]
    named, length = split_names(settings.scenarios), batch.real.shape[1] if batch.real is not None else 0
    shape = (batch.size, length) if batch.size >= 3 and 8 <= length <= 128 else (3, min(13, batch.limit))
    shape = (shape[0], length) if batch.fixed else shape
    sizes = Sizes(*shape, longest=min(batch.limit, 512), limit=batch.limit)
    for plan in plans_for(sizes, settings.seed, settings.scenarios, settings.skip_scenarios):
        wanted = plan.core or parameters <= LARGE_MODEL or ALL in named or plan.name in named
        if wanted and (trial := _trial(plan, batch, settings.seed)):
            cheap = ALL in named or plan.call != PLAIN or plan.mask.size * parameters <= _MOST_PRODUCTS
            call = replace(plan.call, training=plan.call.training or own.call.training)
            differentiated = backward and cheap and not call.no_gradients
            trials.append(replace(trial, backward=differentiated, stirred=stirred, call=call))
    return trials


def _trial(plan: Plan, own: Batch, seed: int) -> Trial | None:
    """None for a plan that says nothing of such inputs, or that needs to know the roles of weights."""
    if plan.config or plan.call.layout == "expanded":
        return None
    batch = _samples(plan, own) if own.real is None else _sequences(plan, own, seed)
    if batch is None:
        return None
    other = None if plan.call.other_call == "none" else batch.other(seed)
    if plan.call.other_call == "larger-before" and batch.real is not None:
        larger = len(batch.real) + 1, min(batch.real.shape[1] + 5, batch.limit)
        other = batch.with_tokens(np.ones(larger, bool), seed, "larger")
    elif plan.call.other_call == "larger-before":
        other = own.other(seed).with_rows(np.arange(own.size + 1) % max(own.size, 1))
    added = [name for name in batch.arrays if name not in own.arrays]
    return Trial(plan.name, batch, False, other=other, needs=added[0] if added else None)


def _samples(plan: Plan, own: Batch) -> Batch | None:
    if plan.name == "one-sequence" and own.size > 1:
        return own.with_rows(np.arange(1))
    return None if plan.call == PLAIN or plan.call.no_mask or plan.needs_ids else own


def _sequences(plan: Plan, own: Batch, seed: int) -> Batch | None:
    real = np.asarray(plan.mask, bool)
    ids = next((name for name, array in own.arrays.items() if _holds_ids(name, array, own)), None)
    if own.mask_name is None:
        if plan.call.no_mask or not real[:, 0].all():
            return None
        batch = own.with_tokens(np.ones_like(real), seed, plan.name)
    else:
        batch = own.with_tokens(real, seed, plan.name)
    if ids and own.pad_id is not None and plan.name != "mask-against-ids":
        batch = batch.adding(ids, np.where(real, batch.arrays[ids], own.pad_id).astype(own.arrays[ids].dtype))
    if plan.needs_ids:
        return _with_ids(plan, batch, ids, seed) if ids else None
    if plan.variation:
        floats = [name for name, array in batch.arrays.items() if is_float(array) and "mask" not in name]
        loud = {name: batch.arrays[name] * _LOUD for name in floats}
        return replace(batch, arrays=batch.arrays | loud) if loud and plan.name == "large-scores" else None
    return batch.without_mask() if plan.call.no_mask else batch


def _with_ids(plan: Plan, batch: Batch, ids: str, seed: int) -> Batch | None:
    assert batch.real is not None
    words, column = batch.arrays[ids].copy(), np.arange(batch.real.shape[1])
    if plan.call.given_positions:
        return batch.adding(
            POSITIONS, draws.integers(seed, "positions", words.shape, 0, min(batch.limit, 64))
        )
    if plan.name == "mask-against-ids" and batch.mask_name and batch.pad_id is not None:
        words[:, 1::4] = batch.pad_id
    elif plan.name == "largest-id" and batch.vocabulary:
        words[batch.real & (column % 3 == 0)] = batch.vocabulary - 1
        if batch.token_types > 1 and TYPES not in map(role_of, batch.arrays):
            batch = batch.adding(TYPES, column % batch.token_types * batch.real)
    else:
        return None
    return batch.adding(ids, words)


def _holds_ids(name: str, array: np.ndarray, batch: Batch) -> bool:
    assert batch.real is not None
    return role_of(name) in (IDS, None) and array.dtype.kind == "i" and array.shape == batch.real.shape
