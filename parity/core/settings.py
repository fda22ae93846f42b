"""How a check is run, whatever the fixture and the targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import CHECKED, Precision
from bert_parity.fixtures.scenarios.plans import DEFAULT, OWN, names_in, split_names

DEVICES = ("auto", "cpu", "cuda")

MASK_CONVENTIONS = {
    "auto": "a stock encoder's own convention, and otherwise keep",
    "keep": "integer [B, S], 1 for a real token",
    "keep-float": "the same in the model's dtype",
    "keep-bool": "boolean [B, S], true for a real token",
    "padding": "boolean [B, S], true for padding",
    "additive": "[B, 1, 1, S], 0 for a real token and very negative for padding",
    "additive-2d": "the same as [B, S]",
}


@dataclass(frozen=True)
class Settings:
    """
    Attributes:
        dropout: None for evaluation mode; otherwise training mode with this probability everywhere.
        rtol, atol: Either replaces the measured allowance with a plain `assert_allclose`.
        scenarios, skip_scenarios: Names of scenarios and of their groups, with commas between them.
    """

    dtype: str = "float32"
    device: str = "auto"
    dropout: float | None = None
    seed: int = 0
    mask: str = "auto"
    mapping: Mapping[str, str | None] | None = None
    keep_weights: bool = False
    forward_only: bool = False
    rtol: float | None = None
    atol: float | None = None
    scenarios: str = DEFAULT
    skip_scenarios: str = ""

    def __post_init__(self) -> None:
        for name, choices in (("dtype", CHECKED), ("device", DEVICES), ("mask", tuple(MASK_CONVENTIONS))):
            if getattr(self, name) not in choices:
                raise InputError(f"--{name} is {getattr(self, name)!r}. Give one of {', '.join(choices)}.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise InputError(f"--dropout is {self.dropout}. Give at least 0 and less than 1.")
        if self.seed < 0:
            raise InputError(f"--seed is {self.seed}. Give 0 or more.")
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"--{name} is {value}. Give a finite number, 0 or more.")
        if not split_names(self.scenarios):
            raise InputError(f"--scenarios is empty. Give {OWN} for the fixture's own batch alone.")
        if OWN in split_names(self.skip_scenarios):
            raise InputError(
                "--skip-scenarios names the fixture's own batch, which always runs. Leave it out."
            )
        names_in(self.scenarios)
        names_in(self.skip_scenarios, "--skip-scenarios")

    @property
    def precision(self) -> Precision:
        return CHECKED[self.dtype]

    @property
    def stored_dtype(self) -> str:
        """Of the weights and inputs that a target is given."""
        return self.precision.stored.name

    def refuse_float8(self, what: str) -> None:
        if self.precision.scaled_operands:
            raise InputError(f"--dtype float8 does not apply to {what}. Give {self.stored_dtype}.")

    @property
    def dropout_key(self) -> int:
        # Spread over all 63 bits, so that a kernel that loses half of the key is caught.
        return (self.seed + 1) * 0x9E3779B97F4A7C15 % 2**63

    @property
    def overrides_allowance(self) -> bool:
        return self.rtol is not None or self.atol is not None
