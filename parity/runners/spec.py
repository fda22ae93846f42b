"""What a target is, and the job that it is given."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bert_parity.fixtures.core.errors import InputError, require_file
from bert_parity.parity.core.settings import Settings

# Name: (framework, whether it runs on the shared kernels, the function in its framework's module).
BUILT_IN = {
    "torch-fused": ("torch", True, "fused_encoder"),
    "paddle-fused": ("paddle", True, "fused_encoder"),
    "paddle-static": ("paddle", True, "static_encoder"),
    "torch-stock": ("torch", False, "stock_encoder"),
    "paddle-stock": ("paddle", False, "stock_encoder"),
}

_SHIPPED = r"(?i:.*\.(onnx|pt2|json|pdmodel))"
HUGGING_FACE = "huggingface"  # Hugging Face's model for the checkpoint.

# A pattern for a target's name: the module of this folder that opens such a target as a `Runner`.
RUNTIMES = {
    "|".join(BUILT_IN): "built_in",
    HUGGING_FACE: "hugging_face",
    r"(.*\.py|.*/.*|[A-Za-z_]\w*(\.[A-Za-z_]\w*)*):[^\W\d]\w*": "user_model",
    _SHIPPED: "shipped.graph_runner",
}

# The whole reason for which a model that keeps its own embeddings turns a fixture down.
NO_TOKEN_TYPES = "It takes no token_type_ids, and the fixture's are not all 0."


class CannotRun(Exception):
    """This machine, dtype or mode rules the target out. A default target is then skipped."""


class WrongShape(InputError):
    """The model returned no tensor of its output's shape."""


@dataclass(frozen=True)
class RunFailure:
    """Why there is no trace. `status` is ERROR, or SKIPPED for a target that cannot run here."""

    status: str
    reason: str
    output: str = ""


@dataclass(frozen=True)
class Target:
    """A built-in, a file or FILE.py:FUNCTION, run in its own process; or a `function`, run in this one."""

    name: str
    function: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str] | Callable[..., Any]) -> "Target":
        if isinstance(given, str | os.PathLike):
            _check_name(name := os.fspath(given))
            return cls(name)
        if not callable(given):
            raise InputError(f"The target {given!r} is no model. Give a name, a function or a model.")
        if hasattr(given, "named_parameters") and not isinstance(given, type):
            return cls(type(given).__name__, lambda _: given)
        return cls(getattr(given, "__name__", type(given).__name__), given)

    @property
    def runtime(self) -> str | None:
        if self.function is not None:
            return "user_model"
        return next((module for name, module in RUNTIMES.items() if re.fullmatch(name, self.name)), None)

    @property
    def is_file(self) -> bool:
        """Whether it is a shipped file, such as MODEL.onnx."""
        return self.function is None and re.fullmatch(_SHIPPED, self.name) is not None

    @property
    def built_in(self) -> bool:
        return self.function is None and self.name in BUILT_IN

    @property
    def framework(self) -> str | None:
        return BUILT_IN[self.name][0] if self.built_in else None

    @property
    def fused(self) -> bool:
        return self.built_in and BUILT_IN[self.name][1]


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        trace: Where to write. The pool fills it in.
        feeds: A trace of the inputs and gradients on which to run each layer alone.
        landmarks: A trace of the values by which the tensors in a shipped file are recognised.
        float64: Compute in float64, on values that are still rounded to the tested dtype.
        variant: The model may have parameters that BERT has not.
        recorder: The module whose `record(target, inputs, job, writer, header)` does the work.
        scenarios: A file of scenarios, to run after the fixture's batch or, with `only_scenarios`, alone.
        own_dropout: The model is to draw its own masks, even if it could take the key.
        keep_worker: Another job may follow, so its process is not ended.
        options: What else that function needs, as JSON.
    """

    settings: Settings
    trace: str = ""
    feeds: str | None = None
    float64: bool = False
    variant: bool = False
    recorder: str = f"{__package__}.recorder"
    options: dict[str, Any] = field(default_factory=dict)
    scenarios: str | None = None
    only_scenarios: bool = False
    keep_worker: bool = False
    landmarks: str | None = None
    own_dropout: bool = False

    @property
    def compute_dtype(self) -> str:
        return "float64" if self.float64 else self.settings.stored_dtype


def names_file(location: str) -> bool:
    return location.endswith(".py") or os.sep in location


def _check_name(name: str) -> None:
    if Target(name).runtime is None:
        raise InputError(
            f"Unknown target {name!r}. Give FILE.py:FUNCTION, a file that ends in .onnx, .pt2, .json "
            f"or .pdmodel, or one of {', '.join(BUILT_IN)}."
        )
    if Target(name).is_file:
        return require_file(name)
    location = name.rpartition(":")[0] or name
    if names_file(location) and not Path(location).is_file():
        raise InputError(f"{location}: no such file. Check the path in the target {name!r}.")
