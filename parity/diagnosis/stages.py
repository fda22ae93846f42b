"""Placing a fault in a model that shows nothing between its input and its output.

A layer whose branches end in zeros, and whose norms have gain 1 and bias 0, only standardises its input,
whatever else is wrong in it. So the layers get their weights one by one, until the output goes wrong.
"""

from dataclasses import replace

from bert_parity.parity.core.probes import staged_fixture
from bert_parity.parity.core.tensors import CHAIN, FORWARD, Key
from bert_parity.parity.core.trace import STAGE, Tensors
from bert_parity.parity.oracle.model import Oracle
from bert_parity.parity.verdict.references import OracleReference


def first_wrong_layer(oracle: Oracle, trace: Tensors) -> int | None:
    """For a model whose output is wrong. None if it has no stages, or is wrong with every layer idle."""
    output = Key(oracle.depth - 1, FORWARD, "encoder.output")
    for active in range(oracle.depth):
        if output not in trace.keys(case := f"{STAGE}{active}"):
            return None
        staged = replace(oracle, fixture=staged_fixture(oracle.fixture, active))
        *_, last = OracleReference(staged, forward_only=True).stack(CHAIN)
        if not last[output].compare(case, output, trace.read(case, output)).passed:
            return active - 1 if active else None
    return oracle.depth - 1
