"""A check's scenarios: which there are, and the result of each target on them."""

from collections.abc import Sequence

from bert_parity.fixtures.core.errors import some_of
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.fixtures.scenarios.plans import DEFAULT, OWN
from bert_parity.fixtures.scenarios.scenario import Scenario
from bert_parity.fixtures.scenarios.suite import Suite, draw_suite
from bert_parity.parity.core.results import ERROR, FAILED, PASSED, ScenarioResult, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout
from bert_parity.parity.pipeline.stages import Lineup

# The built-in targets run the same code in every layer, so two layers of a deep model show as much as all.
_SHALLOW, _BUILT_IN_LAYERS = 3, 2


def suite_for(fixture: Fixture, settings: Settings, lineup: Lineup) -> Suite:
    built_in = all(target.built_in for target in lineup.everyone)
    # A jump in magnitude rightly saturates an FP8 scale that was taken from earlier calls.
    steady = settings.precision.scaled_operands and settings.scenarios == DEFAULT
    return draw_suite(
        fixture,
        settings.precision,
        settings.seed,
        settings.scenarios,
        settings.skip_scenarios + ",values" * steady,
        backward=not settings.forward_only,
        with_ids=not built_in,
        layers=_BUILT_IN_LAYERS if built_in and fixture.config.num_hidden_layers > _SHALLOW else None,
    )


def timeout_for(fixture: Fixture, scenarios: Sequence[Scenario]) -> float:
    return max(map(default_timeout, [fixture, *(scenario.fixture for scenario in scenarios)]))


def add_results(result: TargetResult, found: Sequence[ScenarioResult], suite: Suite) -> None:
    """To a target that has its verdict on the fixture's own batch."""
    if result.status == ERROR:
        return
    result.scenarios = [ScenarioResult(OWN, result.status), *found]
    if result.status == PASSED and any(item.status == FAILED for item in found):
        result.status = FAILED
    assert result.header is not None
    ran, judged = result.header.scenarios, {item.name for item in found}
    relevant = [item.name for item in suite.scenarios if result.header.embedded or not item.needs_ids]
    for names, why in (
        ([name for name in relevant if name not in ran], "that it cannot be given"),
        (
            [name for name in relevant if name in ran and name not in judged],
            "on which the reference has no answer",
        ),
    ):
        if names:
            result.not_checked.append(f"scenarios {why}: {some_of(names, 6)}")
