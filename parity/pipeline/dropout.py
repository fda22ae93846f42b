"""The dropout trials of a target that draws its own masks, as part of its result."""

from dataclasses import replace

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.dropout_trial import DRAWS
from bert_parity.parity.core.results import FAILED, PASSED, TargetResult
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.trace import Tensors
from bert_parity.parity.diagnosis.dropout import explain_dropout
from bert_parity.parity.pipeline.failures import unshrunk
from bert_parity.parity.verdict.dropout import trial_judges


def add_trials(
    result: TargetResult, trace: Tensors, fixture: Fixture, settings: Settings, is_bert: bool
) -> None:
    """Judge them, and explain the first that fails. `is_bert` says that the oracle's arithmetic holds."""
    if result.status != PASSED:
        result.not_checked.append("dropout, since it does not pass without")
        return
    if not is_bert:
        result.unjudged.append("had only its visible dropout masks judged, since the reference is a variant")
    for judge in trial_judges(trace, fixture, settings):
        comparisons = judge.comparisons(masks_only=not is_bert)
        result.comparisons = [*result.comparisons, *comparisons]
        note = (
            f"dropout by replay, since it does not show all its masks; {DRAWS} calls were judged as a sample"
        )
        result.not_checked += [] if judge.is_replayed or not is_bert or note in result.not_checked else [note]
        if failures := sorted(
            (item for item in comparisons if not item.passed), key=lambda item: item.key.order
        ):
            result.status, result.scenario, result.divergence = FAILED, result.scenarios[0].name, failures[0]
            result.scenarios[0] = replace(result.scenarios[0], status=FAILED)
            result.findings = explain_dropout(judge, failures)
            result.smallest = unshrunk(fixture, "dropout is judged by statistics over the batch")
            return
