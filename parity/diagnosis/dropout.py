"""Explaining a failed dropout trial, by planting faults in the oracle's dropout."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bert_parity.parity.core import dropout_trial
from bert_parity.parity.core.comparison import Comparison, root_mean_square
from bert_parity.parity.core.dropout_trial import ACTIVATION, ATTENTION, DRAWS, EVALUATION, FIRST_CALL
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.sizes import forward_operations
from bert_parity.parity.core.tensors import BACKWARD, EMBEDDINGS, FORWARD, Key
from bert_parity.parity.diagnosis.fault_search import UNEXPLAINED, non_finite
from bert_parity.parity.diagnosis.weight_faults import listed
from bert_parity.parity.oracle.dropout import Factors, scaled
from bert_parity.parity.verdict.dropout import (
    FALSE_ALARMS,
    RATE,
    READ_BACK,
    REPEATS,
    REPLAY,
    SENSITIVITY,
    SHARED,
    TrialJudge,
)

REMEDIES = {
    "dropout-site": "Drop the embeddings, the attention probabilities and each block's projection, no more. "
    "The frameworks' layers also drop the activation: set layer.dropout.p = 0, or in Paddle act_dropout=0",
    "dropout-rate": "Use attention_probs_dropout_prob in attention, and hidden_dropout_prob elsewhere",
    "dropout-scale": "Divide what is kept by 1 - p; in Paddle, use the mode upscale_in_train",
    "dropout-repeats": "Draw from a generator that moves on, and give each element a counter of its own",
    "dropout-backward": "Save the mask, or the generator's state, for the backward pass",
}

_LEFT = 0.25  # A replay must leave at most this share of the error.
_MOST_OPERATIONS = 2e9  # In one forward pass. Each suspect of a sample takes `DRAWS` of them.


class _Suspect(NamedTuple):
    cause: str
    detail: str
    change: Callable[[Factors, int], tuple[Factors, Factors]]  # As in `TrialJudge.oracle_sample`.


def explain_dropout(judge: TrialJudge, failures: Sequence[Comparison]) -> list[Finding]:
    """`failures` are in the order of their tensors."""
    if broken := [item for item in failures if item.difference and item.difference.non_finite]:
        return [non_finite(broken[0].key)]
    findings = list(_in_masks(judge, failures))
    rest = [item for item in failures if item.key.layer != EMBEDDINGS and item.case not in (RATE, SHARED)]
    if any(finding.key.layer != EMBEDDINGS for finding in findings) or not rest:
        return findings
    if judge.is_replayed:
        return [*findings, _in_replay(judge, rest[0])]
    read_back = [item for item in rest if item.case == READ_BACK]
    # The scale is checked going forward, and the same tensors are right in evaluation mode.
    if read_back and all(item.key.direction == BACKWARD for item in rest):
        detail = f"Backward does not use forward's mask and scale at {ATTENTION}"
        return [*findings, _finding(read_back[0].key, "dropout-backward", detail)]
    return [*findings, _in_sample(judge, [item for item in rest if item.case != READ_BACK])]


def _finding(key: Key, cause: str, detail: str) -> Finding:
    return Finding(key, cause, detail, REMEDIES[cause])


def _in_masks(judge: TrialJudge, failures: Sequence[Comparison]) -> Iterator[Finding]:
    """What the masks show by themselves."""
    masks = judge.masks[FIRST_CALL]
    for site, mask in masks.items():
        cases = {item.case for item in failures if item.key == dropout_trial.mask_key(site)}
        key, expected = _place(judge, *site), judge.trial.rate(site[1])
        rate = float((mask == 0).sum() / max(1, (mask >= 0).sum()))
        if RATE in cases and not (rate and expected):
            yield _finding(key, "dropout-site", f"There is {'a' if rate else 'no'} dropout at {site[1]}")
        elif RATE in cases:
            yield _finding(
                key, "dropout-rate", f"The rate at {site[1]} is about {rate:.2g}, expected {expected:g}"
            )
        elif REPEATS in cases:
            yield _finding(key, "dropout-repeats", f"The mask at {site[1]} repeats from call to call")
        elif SHARED in cases:
            detail = f"The mask at {site[1]} repeats that of another site, sequence, head, token or feature"
            yield _finding(key, "dropout-repeats", detail)
        elif site[0] == EMBEDDINGS and any(item.case == REPLAY and item.key == key for item in failures):
            found, still = (judge.read(call, key).astype(np.float64) for call in (FIRST_CALL, EVALUATION))
            unscaled = root_mean_square(found - still * (found != 0)) <= _LEFT * expected * root_mean_square(
                still
            )
            detail = "What is kept of the embeddings is not divided by 1 - p"
            yield _finding(key, "dropout-scale", detail) if unscaled else Finding(key, None, UNEXPLAINED)


def _place(judge: TrialJudge, layer: int, name: str) -> Key:
    """The first tensor that a site changes."""
    architecture = judge.oracle.fixture.architecture
    tensors = {block.dropout: block.residual for block in architecture.blocks} | {
        ATTENTION: architecture.attention.projection.reads,
        ACTIVATION: architecture.feed_forward.projection.reads,
    }
    return Key(layer, FORWARD, tensors.get(name, "embeddings.output"))


def _groups(judge: TrialJudge) -> Iterator[tuple[str, ...]]:
    """The sets of a layer's sites, the smallest first."""
    names = list(dict.fromkeys(name for _, name in judge.sites))
    return (group for size in range(len(names)) for group in itertools.combinations(names, size + 1))


def _unscaled(judge: TrialJudge, group: Sequence[str]) -> _Suspect:
    def change(factors: Factors, _: int) -> tuple[Factors, Factors]:
        return {site: np.sign(item) if site[1] in group else item for site, item in factors.items()}, {}

    return _Suspect("dropout-scale", f"What is kept at {listed(group)} is not divided by 1 - p", change)


def _in_replay(judge: TrialJudge, failure: Comparison) -> Finding:
    oracle, factors = judge.oracle, scaled(judge.right_masks, judge.trial.rate)
    if failure.key.direction == FORWARD:
        seen = judge.read(FIRST_CALL, judge.output_key)
        left = {
            suspect: root_mean_square(seen - oracle.run(suspect.change(factors, 0)[0]).output)
            for suspect in map(partial(_unscaled, judge), _groups(judge))
        }
        best = min(left, key=left.__getitem__)
        if left[best] <= _LEFT * root_mean_square(seen - oracle.run(factors).output):
            return _finding(failure.key, best.cause, best.detail)
        return Finding(failure.key, None, f"{UNEXPLAINED}, which shows only with dropout")
    # A mask that backward draws anew, or leaves out, has no part of forward's in it.
    upstream = oracle.real_rows(oracle.fixture.output_gradient)
    right = oracle.run(factors, lambda _: upstream).input_gradient
    error, lost = judge.read(FIRST_CALL, Key(0, BACKWARD, "encoder.input")) - right, []
    for name in dict.fromkeys(name for _, name in judge.sites):
        unmasked: Factors = {site: 1.0 for site in factors if site[1] == name}
        effect = np.subtract(oracle.run(factors, lambda _: upstream, unmasked).input_gradient, right)
        lost += [name] if np.vdot(error, effect) > 0.6 * np.vdot(effect, effect) else []
    if lost:
        return _finding(
            failure.key, "dropout-backward", f"Backward does not use forward's mask at {listed(lost)}"
        )
    return Finding(failure.key, None, f"{UNEXPLAINED}, which shows only with dropout")


def _in_sample(judge: TrialJudge, failures: Sequence[Comparison]) -> Finding:
    """A cause is named if the model's calls pass as a sample of the oracle with that fault, and no other."""
    backward = all(item.case == SENSITIVITY for item in failures)
    key = failures[0].key if backward else judge.output_key
    if any(item.case == REPEATS and item.difference and not item.difference.actual for item in failures):
        return _finding(
            key, "dropout-repeats", "Every call gives the same output: no mask changes, or there is none"
        )
    affordable = forward_operations(judge.oracle.fixture) <= _MOST_OPERATIONS
    fitting = []
    for suspect in _suspects(judge, backward) if affordable else ():
        tests = judge.sample_tests(judge.oracle_sample(suspect.change, backward))
        outcomes = [test.outcome(FALSE_ALARMS / len(tests)) for test in tests]
        if all(item.passed for item in outcomes):
            fitting.append((sum(item.ratio**2 for item in outcomes), suspect))
    if len({suspect.cause for _, suspect in fitting}) == 1:
        _, best = min(fitting, key=lambda entry: entry[0])
        return _finding(key, best.cause, f"{best.detail}, going by {DRAWS} calls")
    what = "gradients" if backward else "outputs"
    return Finding(key, None, f"The {what} of {DRAWS} calls are not distributed as with correct dropout")


def _suspects(judge: TrialJudge, backward: bool) -> Iterator[_Suspect]:
    trial = judge.trial

    def drawn(group: Sequence[str], seed: int, rate: Callable[[str], float] = trial.rate) -> Factors:
        factors = scaled(judge.oracle.drawn(judge.sites, seed, rate), rate)
        return {site: item for site, item in factors.items() if site[1] in group}

    def redrawn(group: Sequence[str], factors: Factors, number: int) -> tuple[Factors, Factors]:
        return factors, drawn(group, DRAWS + number)

    def repeated(group: Sequence[str], factors: Factors, _: int) -> tuple[Factors, Factors]:
        return {**factors, **drawn(group, 0)}, {}

    def at_rate(group: Sequence[str], rate: float, factors: Factors, number: int) -> tuple[Factors, Factors]:
        return {**factors, **drawn(group, number, lambda _: rate)}, {}

    for group in _groups(judge):
        sites = listed(group)
        if backward:
            yield _Suspect(
                "dropout-backward",
                f"Backward does not use forward's mask at {sites}",
                partial(redrawn, group),
            )
            continue
        yield _unscaled(judge, group)
        yield _Suspect("dropout-site", f"There is no dropout at {sites}", partial(at_rate, group, 0.0))
        yield _Suspect(
            "dropout-repeats", f"The mask at {sites} repeats from call to call", partial(repeated, group)
        )
        for rate in {trial.hidden_rate, trial.attention_rate} - {trial.rate(name) for name in group}:
            yield _Suspect("dropout-rate", f"The rate at {sites} is {rate:g}", partial(at_rate, group, rate))
