import contextlib
import itertools
from concurrent.futures import Future

import pytest

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.trace import Trace
from bert_parity.parity.pipeline.encoder import Lineup
from bert_parity.parity.runners.recorder import try_to_record
from bert_parity.parity.runners.spec import Job, Target
from bert_parity.parity.training.task import LEARNING_RATES, Recipe
from bert_parity.parity.training.workload import run_training


class InProcess:
    """A pool that runs even the built-in targets here, where a test can plant faults in them."""

    def __init__(self, folder):
        self._paths = (str(folder / f"{number}.h5") for number in itertools.count())
        self._traces = contextlib.ExitStack()
        self.progress, self.forget = lambda _: None, self._traces.close

    def submit(self, target, fixture, settings, training):
        job, done = Job(settings, next(self._paths), training=training), Future()
        failure = try_to_record(target, fixture, job)
        done.set_result(failure or self._traces.enter_context(contextlib.closing(Trace(job.trace))))
        return done


@pytest.fixture(scope="session")
def small():
    return generate_fixture(BertConfig(100, 64, 2, 2, 96, "gelu_erf"), [12, 5, 0, 9], seed=0)


@pytest.fixture
def train(tmp_path, small):
    def run(*targets, steps=6, optimizer="adamw", rate=None, fixture=small, by_name=True, **settings):
        lineup = Lineup([Target.of(target) for target in targets], None)
        lineup.by_name = by_name
        recipe = Recipe(steps, optimizer, rate or LEARNING_RATES[optimizer])
        return run_training(
            InProcess(tmp_path), lineup, fixture, Settings(**{"device": "cpu"} | settings), recipe
        )

    return run
