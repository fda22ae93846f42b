"""Explaining the wrong outputs that are neither a model's hidden states nor its pooler's."""

from collections.abc import Sequence

from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.tensors import PADDED, POOLED
from bert_parity.parity.diagnosis.fault_search import UNEXPLAINED, non_finite
from bert_parity.parity.oracle.poolings import POOLINGS
from bert_parity.parity.verdict.returned import Outputs

WRONG_POOLING, SKIPPED_POOLER = "pooling-wrong", "pooler-skipped"

_USE_THE_MASK = "Pool over the positions where the mask is 1, and count only those"


def explain_returned(outputs: Outputs, failures: Sequence[Comparison]) -> list[Finding]:
    keys = dict.fromkeys(item.key for item in failures if item.key.is_other_output)
    return [_explain(outputs, [item for item in failures if item.key == key]) for key in keys]


def _explain(outputs: Outputs, failures: Sequence[Comparison]) -> Finding:
    """`failures` are those of one output."""
    key, reference = failures[0].key, outputs.reference
    found = outputs.pooling(key.name)
    if any(item.difference and item.difference.non_finite for item in failures):
        return non_finite(key)
    if found:
        meant = found.meant or found
        # One that is right on the survey's batch may go wrong on this one.
        others = [] if outputs.matches(meant, key.name) else POOLINGS
        for mistake in (found, *(item for item in others if outputs.matches(item, key.name))):
            if mistake.meant and mistake.meant.words == meant.words:
                detail = f"It is {mistake.words}, expected {meant.words}"
                return Finding(key, WRONG_POOLING, detail, _USE_THE_MASK)
    if found and reference and outputs.matches(found, key.name):
        if (theirs := reference.pooling(key.name)) and theirs.words != found.words:
            detail = f"It is {found.words}, and the reference's is {theirs.words}"
            return Finding(key, WRONG_POOLING, detail, "Pool as the reference does")
        if key.name == POOLED and reference.has_pooler:
            detail = f"It is {found.words}, and the reference applies its pooler"
            return Finding(key, SKIPPED_POOLER, detail, "Give the model a pooler, and return its output")
    if any(item.case == PADDED for item in failures):
        return Finding(key, None, "It changes with the padding on the right of a sequence", _USE_THE_MASK)
    return Finding(key, None, UNEXPLAINED)
