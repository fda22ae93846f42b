"""The end-to-end benchmark's contenders, at a small size on the CPU."""

import importlib
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("benchmarks.pretraining")


@pytest.fixture
def race(suite):
    torch.manual_seed(0)
    batch = importlib.import_module("benchmarks.pretraining_batches").padded_batch(
        np.array([26, 15, 19, 22]), 0, 128
    )
    return suite.Race(suite.BertConfig(128, **SIZES), batch, "cpu")


def test_the_contenders_agree_and_each_trains_every_parameter(race):
    race.verify()
    for name, (model, _, _) in race.entrants.items():
        before = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
        race.step(name, race.first)
        # The key's bias has no gradient in theory.
        assert all(
            not torch.equal(parameter, before[key]) or key.endswith("key.bias")
            for key, parameter in model.named_parameters()
        )


def test_a_wrong_result_is_never_timed(race):
    def with_a_tenth_more_gradient(_, __, output):
        return output + 0.1 * (output - output.detach())

    race.fused.bert.encoder.layer[1].register_forward_hook(with_a_tenth_more_gradient)
    with pytest.raises(AssertionError, match="in ours errs"):
        race.verify()
