"""The oracle is handed these masks, so no parity check would notice if they were not random."""

import itertools

import numpy as np
import pytest

from bert_parity.kernels.core.dropout import (
    SITES,
    attention_keep,
    hidden_keep,
    keep_scale,
    philox,
    site,
    threshold,
)

SIGMAS = 5  # one false alarm in 1.7 million comparisons, and the keys are fixed


def hidden(key=1, at=1, rate=0.5, sequence=0):
    return hidden_keep(key, at, rate, sequence, 512, 512)


def attention(key=1, at=0, rate=0.5, sequence=0, heads=1):
    return attention_keep(key, at, rate, sequence, heads, 512, 512).squeeze()


def assert_independent(masks):
    for a, b in itertools.combinations(masks, 2):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < SIGMAS / np.sqrt(a.size)


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [
        (0, (0, 0, 0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        (2**64 - 1, (2**32 - 1,) * 4, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    ],
)
def test_philox_gives_the_published_answers(key, counter, words):
    assert tuple(int(word) for word in philox(key, counter, rounds=10)) == words


def test_the_real_rate_is_close_to_the_asked_and_the_scale_matches_it():
    for rate in np.linspace(0, 1, 1001):
        kept = 1 - threshold(rate) / 256
        assert abs(kept - (1 - rate)) <= 0.002
        assert keep_scale(rate) * kept == pytest.approx(1 if kept else 0)


@pytest.mark.parametrize("draw", [hidden, attention])
@pytest.mark.parametrize("rate", [0.0, 0.01, 0.1, 0.25, 0.5, 0.9, 1.0])
def test_keep_rate_overall_and_in_every_row_and_column(draw, rate):
    keep, expected = np.stack([draw(key, rate=rate) for key in range(4)]), 1 - threshold(rate) / 256
    for axes in ((0, 1, 2), (0, 1), (0, 2)):
        means = keep.mean(axis=axes)
        deviation = np.sqrt(expected * (1 - expected) * means.size / keep.size)
        assert np.abs(means - expected).max() <= SIGMAS * deviation


def test_independent_across_sites_and_layers():
    draws = dict(zip(SITES, (attention, hidden, hidden), strict=True))
    assert_independent([draws[name](at=site(layer, name)) for layer in range(4) for name in SITES])


def test_independent_across_heads():
    assert_independent(attention(heads=8))


@pytest.mark.parametrize("draw", [hidden, attention])
def test_independent_across_sequences(draw):
    assert_independent([draw(sequence=sequence) for sequence in (0, 1, 2, 3, 256, 65536)])


@pytest.mark.parametrize("draw", [hidden, attention])
def test_independent_across_steps_even_with_consecutive_keys(draw):
    assert_independent([draw(key) for key in (0, 1, 2, 3, 2**32, 2**32 + 1, 2**62)])


@pytest.mark.parametrize("draw", [hidden, attention])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_element_depends_on_another_at_any_distance(draw, rate):
    keep = draw(rate=rate)
    spectrum = np.abs(np.fft.rfft2((keep - keep.mean()) / keep.std())) ** 2
    correlations = np.fft.irfft2(spectrum).ravel()[1:] / keep.size
    assert np.abs(correlations).max() < 6 / np.sqrt(keep.size)  # the largest of 131,072


def test_a_decision_does_not_depend_on_the_shape():
    np.testing.assert_array_equal(hidden_keep(1, 1, 0.5, 0, 37, 21), hidden()[:37, :21])
    np.testing.assert_array_equal(attention_keep(1, 0, 0.5, 0, 2, 37, 70), attention(heads=3)[:2, :37, :70])
