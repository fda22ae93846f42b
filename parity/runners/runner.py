"""What the pipeline needs of a runtime.

To add one, write a module whose `opened(target, fixture, config, job)` is a context manager that yields
a `Runner`, and give it a row in `spec.RUNTIMES`. It may have a `preload(target)` for its slow imports.
"""

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.precision import Quantisation
from bert_parity.fixtures.scenarios.call import PLAIN
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.tensors import Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.spec import Job, Target


class Runner(ABC):
    """One target in its runtime. The defaults suit one that keeps its own weights and runs forward only.

    Attributes:
        has_gradients: It can run a scenario backward.
        takes_feeds: It can run each layer alone, on the input and the gradient in `Run.feeds`.
        replays_dropout: Its dropout masks are those of `Settings.dropout_key`.
        quantisation: How it rounds, if it is quantised. It then runs without that, except under `rounding`.
        rounded_weights: The values that its integer parameters stand for.
    """

    has_gradients = False
    takes_feeds = False
    replays_dropout = True
    quantisation: Quantisation | None = None
    rounded_weights: Mapping[Key, np.ndarray]

    @abstractmethod
    def run(self, run: Run) -> np.ndarray:
        """Call the model, `run.put` each tensor that it shows, and return the output's real rows."""

    @abstractmethod
    def describe(self, header: Header) -> None:
        """After the runs: fill in the back end, the versions, and what could not be checked."""

    def takes(self, scenario: Scenario) -> bool:
        """Whether it can be given this scenario at all. If not, the scenario is left out."""
        plain = replace(scenario.call, other_call=PLAIN.other_call) == PLAIN  # A call before needs no help.
        given = scenario.other_weights or scenario.other_hidden_states
        return plain and scenario.call.other_call != "between" and not given

    def load(self, remember_initial: bool = False) -> None:  # noqa: B027
        """Give the model the fixture's weights, and perhaps keep its own for a diagnosis."""

    def record_weights(self, chain: Run) -> None:  # noqa: B027
        """After the fixture's own run: record any weights that the model holds in place of the fixture's."""

    def dropout_disabled(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def rounding(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def runtime_of(target: Target) -> ModuleType:
    return importlib.import_module(f"{__package__}.{target.runtime}")


def opened(
    target: Target, fixture: Fixture, job: Job, dropout: float | None
) -> contextlib.AbstractContextManager[Runner]:
    """The target, built for the fixture's config. `dropout` replaces that config's rates."""
    dropout = 0.0 if fixture.call.training and dropout is None else dropout
    config = fixture.config if dropout is None else with_dropout(fixture.config, dropout)
    return runtime_of(target).opened(target, fixture, config, job)


def with_dropout(config: BertConfig, rate: float) -> BertConfig:
    """A family's further sites, such as ModernBERT's mlp_dropout, are not in the oracle: they are off."""
    own = {name: 0.0 for name in vars(config) if name.endswith("_dropout")}
    return config.replace(hidden_dropout_prob=rate, attention_probs_dropout_prob=rate, **own)
