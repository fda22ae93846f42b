"""A checkpoint's config may leave a field open. A port that took another usual value is not wrong."""

from collections.abc import Sequence
from dataclasses import replace

from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.results import Finding


def rightly_chosen(fixture: Fixture, findings: Sequence[Finding]) -> dict[str, object]:
    """The guessed fields to which these findings give one other value, and one that the field may have."""
    chosen = {}
    for name, allowed in getattr(fixture.config, "guessed", {}).items():
        values = {item.setting[1] for item in findings if item.setting and item.setting[0] == name}
        if len(values) == 1 and values <= set(allowed):
            chosen[name] = values.pop()
    return chosen


def settled(fixture: Fixture, chosen: dict[str, object]) -> Fixture:
    """With these values, which are then no guesses."""
    still_open = {name: values for name, values in fixture.config.guessed.items() if name not in chosen}
    return replace(fixture, config=fixture.config.replace(**chosen, guessed=still_open))


def with_doubts(fixture: Fixture, findings: Sequence[Finding]) -> list[Finding]:
    """Each that rests on a guess says so."""
    guessed = getattr(fixture.config, "guessed", {})
    return [
        replace(
            item,
            detail=f"{item.detail}, which was only a guess",
            remedy=f"If the model is right, put {item.setting[0]} {item.setting[1]} in the config",
        )
        if item.setting and len(guessed.get(item.setting[0], ())) > 1
        else item
        for item in findings
    ]
