"""The built-in targets: the fused and the stock encoders of each framework, and a static Program."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from bert_parity.encoders.recording import recording
from bert_parity.fixtures.model.config import BertConfig
from bert_parity.fixtures.model.families import architecture_of
from bert_parity.fixtures.scenarios.call import PLAIN, Call
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.kernels.core.float8 import WIDTH_MULTIPLE
from bert_parity.parity.core.tensors import BACKWARD, FORWARD, Key
from bert_parity.parity.runners.framework import Framework, framework_module, serving
from bert_parity.parity.runners.module_runner import ModuleRunner
from bert_parity.parity.runners.rows import Arrangements
from bert_parity.parity.runners.run import Run
from bert_parity.parity.runners.runner import Runner
from bert_parity.parity.runners.spec import BUILT_IN, CannotRun, Job, Target
from bert_parity.parity.runners.weights import LoadingRunner


def preload(target: Target) -> None:
    framework_module(BUILT_IN[target.name][0])


@contextlib.contextmanager
def opened(target: Target, fixture: Fixture, config: BertConfig, job: Job) -> Iterator[Runner]:
    settings, (name, fused, function) = job.settings, BUILT_IN[target.name]
    framework, build = (
        framework_module(name).Adapter(settings.device),
        getattr(framework_module(name), function),
    )
    with framework.prepared(settings.seed), serving(framework, fused, job) as backend:
        if not fused and (beyond := set(architecture_of(config).beyond_bert) - {"shared layers"}):
            raise CannotRun(f"the framework's own encoder cannot have {', '.join(sorted(beyond))}")
        options = {}
        if settings.precision.scaled_operands and not job.float64:
            _require_float8(fused, config)
            options["compute_dtype"] = settings.dtype
        if target.name == "paddle-static":
            training = settings.dropout is not None or fixture.call.training
            program = build(config, job.compute_dtype, training, settings.dropout_key, **options)
            with contextlib.closing(program):
                yield ProgramRunner(target, fixture, job, framework, backend, program)
        else:
            module = build(config, job.compute_dtype, **options)
            yield ModuleRunner(target, fixture, job, framework, backend, module)


def _require_float8(fused: bool, config: BertConfig) -> None:
    if not fused:
        raise CannotRun("the framework's own encoder has no float8")
    architecture = architecture_of(config)
    if architecture.is_gated or architecture.rotary_theta:
        raise CannotRun("float8 is for post-norm layers without gates or rotary positions")
    if config.hidden_size % WIDTH_MULTIPLE or config.intermediate_size % WIDTH_MULTIPLE:
        raise CannotRun(f"float8 needs sizes that are multiples of {WIDTH_MULTIPLE}")


class ProgramRunner(LoadingRunner):
    """Paddle's Program and Executor, around the fused encoder."""

    fused = True

    def __init__(
        self, target: Target, fixture: Fixture, job: Job, framework: Framework, backend: str, program: Any
    ) -> None:
        super().__init__(target, fixture, job, framework, backend)
        self.program = program
        self.shapes = {name: tuple(shape) for name, shape in program.shapes.items()}
        self.identities = {name: name for name in self.shapes}
        self._gradients: dict[str, np.ndarray] = {}

    def takes(self, scenario: Scenario) -> bool:
        """A program is fed copies of arrays, and runs forward and backward at once."""
        call = scenario.call
        follows = call.other_call if call.follows_another else PLAIN.other_call
        return call == Call(other_call=follows, training=call.training) and not scenario.needs_ids

    def set_parameter(self, name: str, array: np.ndarray) -> None:
        self.program.set_parameter(name, array)

    def get_parameter(self, name: str) -> np.ndarray:
        return self.program.get_parameter(name)

    def gradient(self, name: str) -> np.ndarray | None:
        return self._gradients.get(name)

    def call(self, run: Run) -> np.ndarray:
        fixture, self._gradients = run.fixture, {}  # Or the last run's would be in memory beside this one's.
        real = Arrangements(fixture.mask).batch_major.real
        upstream = run.given(fixture.output_gradient) if run.backward else None
        with recording(run.put_fused) if run.scenario.observed else contextlib.nullcontext():
            output, dx, self._gradients = self.program.run(
                run.given(fixture.hidden_states), fixture.mask, upstream
            )
        rows = real(output)
        run.put(Key(run.depth - 1, FORWARD, "encoder.output"), rows)
        if run.backward:
            run.differentiated.update(range(run.depth))
            run.put(Key(0, BACKWARD, "encoder.input"), real(dx))
        return rows
