"""What a check does for shipped models alone: fitting the fixture to them, and finding landmarks."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace

import numpy as np

from bert_parity.fixtures.core.errors import InputError
from bert_parity.fixtures.model.precision import PRECISIONS, Precision
from bert_parity.fixtures.scenarios.batches import embedded, rearranged, with_tokens
from bert_parity.fixtures.scenarios.fixture import Fixture
from bert_parity.parity.core.arrays import download
from bert_parity.parity.core.comparison import Comparison
from bert_parity.parity.core.landmarks import TOLERANCE, sample_rows
from bert_parity.parity.core.results import Finding
from bert_parity.parity.core.settings import Settings
from bert_parity.parity.core.sizes import default_timeout
from bert_parity.parity.core.tensors import CHAIN, FORWARD, ROUNDED, ROUNDED_ALONE, ROUNDED_REPADDED, Key
from bert_parity.parity.core.trace import Header
from bert_parity.parity.pipeline.stages import Started
from bert_parity.parity.runners.pool import Pool
from bert_parity.parity.runners.spec import NO_TOKEN_TYPES, Job, RunFailure, Target
from bert_parity.parity.verdict.references import Reference

_SURVEY = "bert_parity.parity.runners.shipped.survey"


def fitted(
    pool: Pool, targets: Sequence[Target], fixture: Fixture, settings: Settings
) -> tuple[Fixture, Settings]:
    """A batch and a dtype that the files among the targets declare that they take."""
    job, timeout = Job(settings, recorder=_SURVEY, keep_worker=True), default_timeout(fixture)
    surveys = [pool.submit(target, {}, job, timeout, quiet=True) for target in targets if target.is_file]
    # A file that cannot be opened fails its next job in the same way, and is reported then.
    headers = [outcome.header for item in surveys if not isinstance(outcome := item.result(), RunFailure)]
    for header in headers:
        fixture = _fitted_batch(fixture, **header.details)
    settings = with_dtype_of(headers, settings)
    return fixture, replace(settings, forward_only=settings.forward_only or len(surveys) == len(targets))


def with_dtype_of(headers: Sequence[Header], settings: Settings) -> Settings:
    """The dtype of the files' weights takes the place of the default."""
    if headers:
        settings.refuse_float8("a shipped file")
    if len(dtypes := {header.dtype for header in headers} & PRECISIONS.keys()) > 1:
        raise InputError(f"The files hold {' and '.join(sorted(dtypes))} weights. Check each by itself.")
    return replace(settings, dtype=dtypes.pop()) if dtypes and settings.dtype == "float32" else settings


def refuse_token_types(targets: Sequence[Target], started: Started, fixture: Fixture) -> bool:
    """Whether a target has no input for the fixture's. A callable shows that only once it is built."""
    if not (fixture.outer_weights and fixture.tokens and fixture.tokens.token_type_ids.any()):
        return False
    outcomes = [started[target.name].result() for target in targets if not target.built_in]
    if refused := any(isinstance(item, RunFailure) and item.reason == NO_TOKEN_TYPES for item in outcomes):
        wait(started.values())  # A process takes one job at a time.
    return refused


def without_token_types(fixture: Fixture) -> Fixture:
    assert fixture.tokens is not None
    zeros = np.zeros_like(fixture.tokens.token_type_ids)
    return embedded(with_tokens(fixture, replace(fixture.tokens, token_type_ids=zeros)))


def _fitted_batch(
    fixture: Fixture, batch: int | None, length: int | None, largest_batch: int | None, longest: int | None
) -> Fixture:
    own_batch, own_length = fixture.mask.shape
    batch = batch or min(own_batch, largest_batch or own_batch)
    length = length or min(own_length, longest or own_length)
    if (batch, length) == fixture.mask.shape:
        return fixture
    sequences = np.resize(np.argsort(-fixture.lengths, kind="stable"), batch)
    columns = np.arange(length).clip(max=own_length - 1)
    mask = fixture.mask[sequences][:, columns] * (np.arange(length) < own_length)
    if mask.all() and not fixture.mask.all():  # Without padding, nothing would show that the mask is used.
        mask[-1, max(1, 2 * length // 3) :] = 0
    cut = replace(rearranged(fixture, sequences, columns, mask), source=f"{fixture.source}, cut to fit")
    return embedded(cut) if cut.tokens and cut.outer_weights else cut


def landmarks(references: Iterable[Reference], precision: Precision) -> Iterator[tuple[Key, np.ndarray]]:
    """A later reference's replace an earlier one's. A layer's input is whole, so that it can be fed."""
    tolerance = 0.0  # The largest relative allowance in the whole stack.
    for expectations in (found for reference in references for found in reference.stack(CHAIN)):
        for key, expected in expectations.items():
            if key.direction == FORWARD and key.in_encoder:
                tolerance = max(tolerance, (expected.allowance.rms or 0.0) / (expected.magnitude or np.inf))
                whole = key.name == "input"
                rows = download(expected.value if whole else sample_rows(expected.value))
                yield key, precision.store(rows) if whole else rows
    yield TOLERANCE, np.array([tolerance])


def rounding_finding(failures: Sequence[Comparison]) -> Finding | None:
    """For a quantised model that is right until it rounds."""
    cases = {item.case for item in failures}
    if not cases & {ROUNDED, ROUNDED_ALONE, ROUNDED_REPADDED}:
        return None
    detail = "It is right with its rounding taken out, but loses more by rounding than its scheme explains"
    if ROUNDED_REPADDED in cases:
        detail = "It is right with its rounding taken out, but with it the padding reaches the real tokens"
    remedy = (
        "Calibrate its scales again, and do not quantise the attention mask or the scores that it is added to"
    )
    return Finding(failures[0].key, None, detail, remedy)
