import pytest

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.replacements.workload import check_module, in_this_process
from bert_parity.parity.reports import modules as report
from bert_parity.parity.runners.spec import Target


@pytest.fixture
def check():
    """A module's check in this process. A target is a built-in's name, or what stands in for ours."""

    def run(subject, *targets, **settings):
        runner = in_this_process([Target(x) if isinstance(x, str) else Target("mine", x) for x in targets])
        return check_module(subject, Settings(**{"device": "cpu"} | settings), runner)

    return run


@pytest.fixture
def passes(check):
    """Asserts that every target ran and passed."""

    def run(subject, *targets, **settings):
        outcome = check(subject, *targets, **settings)
        assert outcome.exit_status == 0, report.describe([outcome])
        assert {result.status for result in outcome.results} == {"passed"}, report.describe([outcome])
        return outcome

    return run
