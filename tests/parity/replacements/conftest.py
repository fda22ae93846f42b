import contextlib

import pytest

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.pipeline import stages
from bert_parity.parity.replacements.workload import ModuleWorkload
from bert_parity.parity.reports.modules import describe
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import Target


@pytest.fixture
def check():
    """A module's check in this process. A target is a built-in's name, or what stands in for ours."""

    def run(module, *targets, required=(), **settings):
        named = [Target(x) if isinstance(x, str) else Target("mine", x) for x in targets]
        workload = ModuleWorkload(module, Settings(**{"device": "cpu"} | settings))
        with contextlib.closing(Pool([])) as pool:
            return stages.run(pool, stages.Lineup(named, required=required), workload)

    return run


@pytest.fixture
def passes(check):
    """Asserts that every target ran and passed."""

    def run(module, *targets, **settings):
        outcome = check(module, *targets, **settings)
        assert outcome.exit_status == 0, describe(outcome)
        assert {result.status for result in outcome.targets} == {"passed"}, describe(outcome)
        return outcome

    return run
