"""Which of a model's arguments takes which input."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

from bert_parity.fixtures.core.errors import InputError
from bert_parity.parity.runners.calling import TOKEN_ARGUMENTS

IDS, MASK, TYPES, POSITIONS = "input_ids", "attention_mask", "token_type_ids", "position_ids"

_ROLES = {IDS: r"((input|token|word|src)_)?ids|(input_|src_)?tokens", **TOKEN_ARGUMENTS}
_UNNAMED = re.compile(r"arr_\d+")  # As `numpy.savez` names what it is given by position.


def role_of(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), None)


@dataclass(frozen=True)
class Arguments:
    """
    Attributes:
        positional: How many of `names`, from the first, can be given by position.
        more_positions, more_keywords: It has `*args`, or `**kwargs`.
    """

    names: Sequence[str]
    required: Sequence[str]
    positional: int = 0
    more_positions: bool = False
    more_keywords: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Arguments":
        try:
            parameters = signature(function).parameters.values()
        except (TypeError, ValueError, RuntimeError):  # Compiled code may have no signature.
            return cls([], [], more_positions=True)
        kinds = [item.kind for item in parameters]
        named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        return cls(
            [item.name for item in named],
            [item.name for item in named if item.default is item.empty],
            sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds),
            Parameter.VAR_POSITIONAL in kinds,
            Parameter.VAR_KEYWORD in kinds,
        )

    def for_role(self, role: str) -> str | None:
        """Of several masks, that of the padding: PyTorch's `mask` is another one."""
        found = [name for name in self.names if role_of(name) == role]
        return min(found, key=lambda name: (name != role, "pad" not in name), default=None)

    def named(self, given: str) -> str | None:
        """The argument that has this input's name, or its role."""
        role = role_of(given)
        return given if given in self.names else self.for_role(role) if role else None

    def places(self, given: Sequence[str], in_order: bool) -> dict[str, str]:
        """The argument for each input: by name, by role, then by position.

        Unless `in_order`, an input with a name of its own goes by position only to a required argument.
        """
        places = {name: name for name in given if name in self.names}
        for name in given:
            if (own := self.named(name)) and own not in places.values():
                places.setdefault(name, own)
        for name in [name for name in given if name not in places]:
            unnamed = bool(_UNNAMED.fullmatch(name))
            free = [
                own
                for own in (self.names if unnamed or (in_order and not self.more_keywords) else self.required)
                if own not in places.values() and (unnamed or role_of(own) in (None, role_of(name)))
            ]
            if not (free or self.more_positions or self.more_keywords):
                raise InputError(
                    f"It has no argument for the input {name}: it takes {', '.join(self.names) or 'none'}. "
                    "Give inputs that both models take, with --inputs."
                )
            places[name] = free[0] if free else name
        return places

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """By position as far as there is no gap, since some arguments can be given in no other way."""
        keywords, leading = dict(values), []
        for name in self.names[: self.positional]:
            if name not in keywords:
                break
            leading.append(keywords.pop(name))
        for name in [name for name in keywords if name not in self.names] if self.more_positions else ():
            if not (leading and self.more_keywords) or _UNNAMED.fullmatch(name):
                leading.append(keywords.pop(name))
        return function(*leading, **keywords)
