"""Filling a shipped model's inputs from a fixture: what each one takes, and in which form."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.runners import calling
from bert_parity.parity.runners.shipped.program import Input
from bert_parity.parity.runners.spec import Job

IDS, HIDDEN, MASK = "input_ids", "hidden_states", "attention_mask"
TYPES, POSITIONS = "token_type_ids", "position_ids"

_NAMES = calling.TOKEN_ARGUMENTS | {
    HIDDEN: r"(?!inputs_embeds).*(hidden|embed|feature|state).*",
    IDS: r"((input|src|token|word)s?_?)?(word_)?(ids?|tokens?)",
}
# What exporters call an input that was given no name.
_ANONYMOUS = r"(onnx::\w+|_jst.*|(input|inp|in|arg|data|feed|tensor|[a-z])s?)?[\d._:]*"


@dataclass(frozen=True)
class Arguments:
    """
    Attributes:
        inputs: For each role that the model takes, its input.
        guessed: The roles that no name gave away.
    """

    inputs: Mapping[str, Input]
    guessed: tuple[str, ...] = ()

    @property
    def first(self) -> Input:
        return self.inputs.get(IDS) or self.inputs[HIDDEN]

    @property
    def fixed_shape(self) -> tuple[int | None, int | None]:
        """The batch's size and its length, each None if it is free."""
        batch, length, *_ = self.first.shape or (None, None)
        return batch, length

    @property
    def doubtful(self) -> bool:
        """Whether an input that has a name of its own was taken for token types, which a model can lack."""
        return TYPES in self.guessed and not re.fullmatch(_ANONYMOUS, self.inputs[TYPES].name)

    def arrays(self, fixture: Fixture, job: Job) -> dict[str, np.ndarray]:
        values = {
            HIDDEN: job.settings.precision.store(fixture.hidden_states),
            **(vars(fixture.tokens) if fixture.tokens else {}),
        }
        if MASK in self.inputs:
            values[MASK] = _mask(self.inputs[MASK], fixture.mask, job)
        left_out = {MASK: fixture.call.no_mask, POSITIONS: not fixture.call.given_positions}
        return {
            item.name: np.array(values[role], item.dtype, order="C")
            for role, item in self.inputs.items()
            if not (item.optional and left_out.get(role))
        }


def possible_arguments(inputs: Sequence[Input], has_ids: bool) -> list[Arguments]:
    """Every way to fill the inputs, the likeliest first. There are several only if names leave it open."""
    named: dict[str, Input] = {}
    for item in inputs:
        name = re.sub(r"^serving_default_|[.:]\d+$", "", item.name.lower())
        fits = (
            role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name) and _can_take(item, role)
        )
        if (role := next(fits, None)) and role not in named:
            named[role] = item
    if IDS in named and HIDDEN in named and named[HIDDEN].optional:
        del named[HIDDEN]
    rest = [item for item in inputs if item not in named.values() and not (item.optional and named)]
    ways = list(_guesses(named, rest, has_ids))
    if not ways:
        raise unfillable(rest[-1] if rest else named.get(HIDDEN))
    return ways


def unfillable(item: Input | None) -> InputError:
    cause = f"Its input {item} cannot be filled" if item else "It has no input for token ids or hidden states"
    return InputError(
        f"{cause}. The harness has {IDS} or {HIDDEN}, and {MASK}, {TYPES} and {POSITIONS}. "
        "Export it with those alone, or give a function that supplies the rest."
    )


def _guesses(named: dict[str, Input], rest: Sequence[Input], has_ids: bool) -> Iterator[Arguments]:
    starts = [role for role in (IDS, HIDDEN) if role in named]
    for start in starts if len(starts) == 1 else () if starts else (IDS, HIDDEN)[:: 1 if has_ids else -1]:
        free = [role for role in (start, MASK, TYPES)[: 3 if start == IDS else 2] if role not in named]
        unknown = [item for index, item in enumerate(rest) if index < len(free) or not item.optional]
        for roles in itertools.permutations(free, len(unknown)):
            inputs = named | dict(zip(roles, unknown, strict=True))
            if start in inputs and all(_can_take(item, role) for role, item in inputs.items()):
                yield Arguments(inputs, roles)


def _can_take(item: Input, role: str) -> bool:
    kinds, ranks = {HIDDEN: ("fV", (3,)), MASK: ("biufV", (2, 3, 4))}.get(role, ("iu", (2,)))
    return (item.dtype is None or item.dtype.kind in kinds) and (
        item.shape is None or len(item.shape) in ranks
    )


def _mask(item: Input, mask: np.ndarray, job: Job) -> np.ndarray:
    """In the convention that `--mask` names, or else that the input's type and name suggest."""
    shape, convention = item.shape or mask.shape, job.settings.mask
    real = item.dtype is not None and item.dtype.kind in "fV"
    if convention == "auto":
        boolean = "padding" if "pad" in item.name.lower() else "keep-bool"
        convention = "additive" if real and len(shape) == 4 else boolean if item.dtype == bool else "keep"
    array = calling.mask_array(mask, convention, str(item.dtype) if real else job.compute_dtype)
    if len(shape) == 2:
        return array if item.shape is None else array.reshape(mask.shape)
    queries = 1 if shape[-2] == 1 else mask.shape[1]
    return array.reshape(len(mask), *[1] * (len(shape) - 2), -1).repeat(queries, axis=-2)
