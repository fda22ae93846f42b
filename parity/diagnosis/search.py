"""Finding the cause of a failure."""

from collections.abc import Sequence

from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.results import Finding
from bert_parity.parity.trace import Tensors
from bert_parity.parity.verdict.comparison import Comparison


def diagnose(oracle: Oracle, trace: Tensors, failures: Sequence[Comparison]) -> list[Finding]:
    return [Finding(failures[0].key, None, "No known fault was replayed")]
