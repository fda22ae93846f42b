"""A check that was repeated over seeds."""

from collections.abc import Callable, Sequence
from typing import Any

from bert_parity.parity.core.results import SKIPPED, Pair, Result
from bert_parity.parity.reports.data import pair_data, scenario_data, status_data
from bert_parity.parity.reports.wording import VERDICTS, bits_line, count, ratio_text


def deciding(seeds: Sequence[Result]) -> Result:
    """The first seed whose exit status is the sweep's. A mismatch outranks an error."""
    return max(seeds, key=lambda report: (0, 2, 1)[report.exit_status])


def seed_lines(
    report: Result, error: str = "FAILED", pair_line: Callable[[Pair], str] = bits_line
) -> list[str]:
    word, worst = ("passed", "FAILED", error)[report.exit_status], ratio_text(report.worst_ratio)
    head = f"seed {report.settings.seed}: {word}, worst error {worst} of the allowance"
    return [head, *(f"  {pair_line(pair)}" for pair in report.pairs)]


def tally(seeds: Sequence[Result]) -> tuple[str, str]:
    """How many passed, and the worst error."""
    passed, worst = sum(item.passed for item in seeds), max(item.worst_ratio for item in seeds)
    return f"{passed} of {count(len(seeds), 'seed')} passed", f"{ratio_text(worst)} of the allowance"


def verdict_line(seeds: Sequence[Result]) -> str:
    skipped = ", ".join(target.name for target in seeds[0].targets if target.status == SKIPPED)
    line = f"{VERDICTS[deciding(seeds).exit_status]}: {'; worst error '.join(tally(seeds))}"
    return f"{line}; {skipped} skipped" if skipped else line


def seed_data(report: Result) -> dict[str, Any]:
    return {
        "seed": report.settings.seed,
        "exit_status": report.exit_status,
        "targets": [
            status_data(item)
            | {"cause": item.cause, "worst_ratio": item.worst_ratio, "scenarios": scenario_data(item)}
            for item in report.targets
        ],
        "pairs": [pair_data(pair) for pair in report.pairs],
    }
