import contextlib

import pytest

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.pipeline import stages
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Target
from bert_parity.parity.training.task import LEARNING_RATES, Recipe
from bert_parity.parity.training.workload import TrainingWorkload


@pytest.fixture(scope="session")
def small():
    return generate_fixture(BertConfig(100, 64, 2, 2, 96, "gelu_erf"), [12, 5, 0, 9], seed=0)


@pytest.fixture
def train(small):
    """Runs even the built-in targets in this process, where a test can plant faults in them."""

    def run(*targets, steps=6, optimizer="adamw", rate=None, fixture=small, by_name=True, **settings):
        lineup = stages.Lineup([Target.of(target) for target in targets], named=targets if by_name else ())
        recipe = Recipe(steps, optimizer, rate or LEARNING_RATES[optimizer])
        workload = TrainingWorkload(fixture, Settings(**{"device": "cpu"} | settings), recipe)
        with contextlib.closing(Pool([])) as pool:
            return stages.run(pool, lineup, workload)

    return run
