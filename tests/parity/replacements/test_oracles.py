"""The oracles against PyTorch's float64 autograd, through the plain references."""

import numpy as np
import pytest

from bert_parity.parity.core.settings import Settings
from bert_parity.parity.oracle.arithmetic import Exact
from bert_parity.parity.replacements.apex import EncdecAttention, SelfAttention
from bert_parity.parity.replacements.ascend import NpuAttention
from bert_parity.parity.replacements.decoder import Decoder
from bert_parity.parity.replacements.replacement import Trial, for_oracle
from bert_parity.parity.runners.framework import framework_module

pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("subject", "dropout"),
    [
        (SelfAttention(2, 7, 2, 4, norm_add=True), 0.5),
        (SelfAttention(2, 7, 2, 4, "additive", separate_qkv=True), None),
        (EncdecAttention(2, 7, 2, 4, "time", norm_add=True, source_length=5), 0.5),
        (NpuAttention(2, 7, 2, 4, source_length=5), 0.5),
        (Decoder(2, 7, 2, 4, steps=4), None),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_exact_to_twelve_digits(subject, dropout):
    settings = Settings(dropout=dropout)
    given = for_oracle(subject.inputs(settings, np), Exact(), "float32", np)
    truth = subject.truth(given, Exact(), settings).values
    object.__setattr__(settings, "dtype", "float64")  # which no check offers
    found = subject.run(Trial(framework_module("torch").Adapter("cpu"), settings, given, plain=True))
    assert len(truth) >= 7
    for name, value in truth.items():
        assert found[name].dtype == value.dtype
        np.testing.assert_allclose(found[name], value, rtol=1e-11, atol=1e-12, equal_nan=False, err_msg=name)
