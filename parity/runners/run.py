"""One run of a scenario, and where its tensors go."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.parity.core.arrays import cast
from bert_parity.parity.core.tensors import BACKWARD, QKV, Key
from bert_parity.parity.core.trace import Trace, TraceWriter
from bert_parity.parity.runners.spec import Job


@dataclass
class Run:
    """
    Attributes:
        case: Its name in the trace. With None, nothing is stored.
        feeds: The input and the gradient for each layer, where each is to run alone.
        differentiated: The layers through which a gradient was sent.
        watched: For each of the caller's tensors, its name and a test of whether it has changed.
        masks_seen: Is given the framework's dropout masks in the forward pass.
        upstream: From the output's real rows, the gradient to send back in place of the fixture's.
    """

    job: Job
    scenario: Scenario
    writer: TraceWriter
    case: str | None
    feeds: Trace | None = None
    differentiated: set[int] = field(default_factory=set)
    watched: list[tuple[str, Callable[[], bool]]] = field(default_factory=list)
    masks_seen: Callable[[np.ndarray | None], None] | None = None
    upstream: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def fixture(self) -> Fixture:
        return self.scenario.fixture

    @property
    def backward(self) -> bool:
        return self.scenario.backward

    @property
    def depth(self) -> int:
        return self.fixture.config.num_hidden_layers

    def given(self, array: np.ndarray) -> np.ndarray:
        """Rounded to the tested dtype, in the dtype that the model computes in."""
        return cast(cast(array, self.job.settings.stored_dtype), self.job.compute_dtype)

    def has(self, key: Key) -> bool:
        return (self.case, key) in self.writer.written

    def put(self, key: Key, rows: np.ndarray) -> None:
        if self.case:
            sampled = key.direction == BACKWARD and key.is_parameter and not self.scenario.observed
            (self.writer.write_sample if sampled else self.writer.write)(self.case, key, rows)

    def discard(self, key: Key) -> None:
        if self.case:
            self.writer.discard(self.case, key)

    def stand_in(self, source: Key, destination: Key) -> None:
        if self.case and self.has(source) and not self.has(destination):
            self.writer.copy(self.case, source, destination)

    def put_fused(self, layer: int, name: str, direction: str, rows: np.ndarray) -> None:
        """The callback for `encoders.recording`."""
        inputs = tuple(role.writes for role in self.fixture.architecture.feed_forward.inputs)
        parts = {"attention.qkv": QKV, "ffn.preactivation": inputs}.get(name, (name,))
        for part, array in zip(parts, np.split(rows, len(parts), axis=1), strict=True):
            self.put(Key(layer, direction, part), array)
