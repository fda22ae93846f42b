"""What a check found, whether of encoders, of a module or of training."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.tensors import Key
from bert_parity.parity.core.trace import Header

PASSED, FAILED, ERROR, SKIPPED = "passed", "failed", "error", "skipped"
REFUSED = "refused"  # Of a scenario alone.

Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Finding:
    """One fault. `cause` is None where no known fault explains the difference.

    `setting` is the field of the config, and its value, under which it would be no fault.
    """

    key: Key
    cause: str | None
    detail: str
    remedy: str = ""
    setting: tuple[str, object] | None = None


@dataclass(frozen=True)
class Divergence:
    """Where training first left its allowance: "loss" or a parameter's canonical name. Steps count from 1."""

    step: int
    tensor: str
    ratio: float


@dataclass(frozen=True)
class Drift:
    """A training run against the exact one, by step. A ratio is error over allowance, infinite for NaN.

    Attributes:
        weight_errors: The root mean square over all watched elements.
        weight_ratios: Of the worst parameter.
    """

    losses: np.ndarray
    loss_ratios: np.ndarray
    weight_errors: np.ndarray
    weight_ratios: np.ndarray
    divergence: Divergence | None

    @property
    def worst_ratio(self) -> float:
        return float(max(self.loss_ratios.max(), self.weight_ratios.max()))


@dataclass(frozen=True)
class ScenarioResult:
    """
    Attributes:
        reason: The error that the model raised, or what it returned in place of its output.
        comparisons: Empty for the fixture's own batch, whose comparisons are the target's.
        changed: The caller's tensors that were not the same afterwards.
    """

    name: str
    status: str
    reason: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    changed: tuple[str, ...] = ()

    @property
    def failures(self) -> list[Comparison]:
        return sorted((item for item in self.comparisons if not item.passed), key=lambda item: item.key.order)

    @property
    def worst_ratio(self) -> float:
        return max((item.ratio for item in self.comparisons), default=0.0)


@dataclass(frozen=True)
class SmallestFailure:
    """A fixture that fails, and in words each small change that makes it pass."""

    fixture: Fixture
    boundaries: list[str]


class LayerCost(NamedTuple):
    """The relative error of a layer's output: on an exact input, and in the whole model. None if unseen."""

    alone: float | None
    in_stack: float | None


@dataclass(frozen=True)
class RoundingCost:
    """What a quantised model loses, against itself without rounding.

    Attributes:
        layers: Empty for a model of any architecture, whose first output stands for the hidden states.
        error: The relative error of the last hidden states.
        mean_cosine, pooler_cosine: The lowest over the sequences: of the mean over real tokens, and of the
            pooler's output if there is one.
    """

    scheme: str
    layers: list[LayerCost]
    error: float
    mean_cosine: float
    pooler_cosine: float | None


@dataclass
class TargetResult:
    """
    Attributes:
        reason: Why it was skipped, or how it went wrong; `output` is then the end of what it printed.
        divergence: The first tensor that failed, and `picture` a map of its error over allowance.
        required: A skip counts as an error.
        relative: For each of a module's forward tensors, the mean, largest and smallest relative error.
        seconds, drift: A decoder's time for all steps; the curves of a training run.
        scenario: The one that the divergence and the findings come from; `batch`, if it is not the fixture's.
        poolings: For each output that is a usual pooling, which one in words.
        chosen: Its own values for fields that the config leaves open, under which it was judged.
        module: The target's own name for the place of the first divergence.
        parameters: For a model of any architecture, how each of its parameters was paired.
        unjudged: What the verdict line must say of it, as words that follow its name.
    """

    name: str
    status: str
    header: Header | None = None
    reason: str = ""
    output: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    divergence: Comparison | None = None
    picture: np.ndarray | None = None
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    required: bool = False
    relative: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    seconds: float | None = None
    drift: Drift | None = None
    scenarios: list[ScenarioResult] = field(default_factory=list)
    scenario: str | None = None
    batch: "FixtureSummary | None" = None
    module: str | None = None
    parameters: list[dict[str, Any]] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)
    smallest: SmallestFailure | None = None
    poolings: dict[str, str] = field(default_factory=dict)
    chosen: dict[str, object] = field(default_factory=dict)
    rounding: RoundingCost | None = None

    def scenarios_that(self, status: str) -> list[ScenarioResult]:
        return [item for item in self.scenarios if item.status == status]

    @property
    def backend(self) -> str | None:
        return self.header.backend if self.header else None

    @property
    def cause(self) -> str | None:
        return self.findings[0].cause if self.findings else None

    @property
    def first_divergence(self) -> Key | None:
        if self.findings:
            return self.findings[0].key
        return self.divergence.key if self.divergence else None

    @property
    def worst_ratio(self) -> float:
        ratios = [item.ratio for item in self.comparisons] + [item.worst_ratio for item in self.scenarios]
        return max(ratios, default=0.0)


@dataclass(frozen=True)
class Pair:
    """Two targets compared with each other, on the tensors that both show."""

    first: str
    second: str
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(item.passed for item in self.comparisons)

    @property
    def worst_ratio(self) -> float:
        return max(item.ratio for item in self.comparisons)

    @property
    def elements(self) -> int:
        return sum(item.difference.size for item in self.comparisons if item.difference)

    @property
    def differing(self) -> int:
        return sum(item.difference.differing for item in self.comparisons if item.difference)

    @property
    def summed_difference(self) -> float:
        return sum(item.difference.summed for item in self.comparisons if item.difference)

    @property
    def bitwise(self) -> bool:
        return self.passed and self.differing == 0


@dataclass(frozen=True)
class FixtureSummary:
    """What was checked, without its arrays. `reference` is None for the oracle."""

    source: str
    content_hash: str
    layers: int
    hidden_size: int
    heads: int
    activation: str
    eps: float
    mask: np.ndarray
    reference: str | None = None
    guessed: str = ""  # In words, what the config did not say.


@dataclass(frozen=True)
class ModelSummary:
    """What was checked, for a model of any architecture.

    Attributes:
        source: Where the inputs came from, and `inputs`, their names and shapes.
        model: The class of the reference, and `parameters`, its size.
        convention: Of the mask, if there is one.
    """

    source: str
    reference: str
    model: str
    parameters: int
    inputs: str
    convention: str | None


@dataclass
class Result(Generic[Subject]):
    """The outcome of a check. `subject` says what was checked: for encoders, it is a `FixtureSummary`."""

    subject: Subject
    settings: Settings
    targets: list[TargetResult]
    pairs: list[Pair] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        """0 if all agree, 1 for a mismatch, and 2 if a target could not run or none did."""
        statuses = {
            ERROR if item.required and item.status == SKIPPED else item.status for item in self.targets
        }
        if FAILED in statuses or not all(pair.passed for pair in self.pairs):
            return 1
        return 2 if ERROR in statuses or PASSED not in statuses else 0

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    @property
    def worst_ratio(self) -> float:
        return max(item.worst_ratio for item in self.targets)
