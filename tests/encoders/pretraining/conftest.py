import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from bert_parity.encoders.pytorch import BertForPreTraining, Lamb

WORDS = 99  # Not a multiple of 8, so the decoder is padded.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def config(make_config):
    return make_config(vocab_size=WORDS, max_position_embeddings=40, model_type="bert")


@pytest.fixture
def make_batch():
    """The five arrays of a shard. Each seed has other lengths."""

    def make(seed, count=4, length=24):
        random = np.random.default_rng(seed)
        positions, ends = np.arange(length), random.integers(3, length + 1, (count, 1))
        mask = (positions < ends).astype(np.int64)
        ids, answers = random.integers(0, WORDS, (2, count, length)) * mask
        labels = answers * (random.random(mask.shape) < 0.3)
        return ids, mask * (2 * positions > ends), mask, labels, random.integers(0, 2, count)

    return make


@pytest.fixture
def build(config, device):
    """A model whose biases and norms are not trivial."""

    def make(compute_dtype=None, **changes):
        torch.manual_seed(0)
        model = BertForPreTraining(config.replace(**changes), compute_dtype=compute_dtype)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        return model.to(device)

    return make


@pytest.fixture
def make_lamb():
    def make(model, **options):
        matrices, vectors = ([x for x in model.parameters() if x.ndim == rank] for rank in (2, 1))
        return Lamb([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.01, **options)

    return make
