"""`BertEncoder` on layers that are not BERT's. The harness and `fuse_hugging_face` test their arithmetic."""

import copy
import io

import pytest
import torch

from bert_parity.encoders.pytorch import BertEncoder, BertLayer
from bert_parity.fixtures.core.errors import InputError


def test_packing_changes_nothing_even_across_gaps(build, family, batch, step, close, device):
    """A soft mask is added to the scores, so there every token keeps its column."""
    encoder, (hidden, mask, gradient) = build(**family).to(device), batch(device)
    found, expected = (
        step(encoder, hidden, mask, gradient),
        step(encoder, hidden, (mask - 1) * 200.0, gradient),
    )
    close(found[0], expected[0] * mask[..., None])
    for actual, wanted in zip(found[1:], expected[1:], strict=True):
        close(actual, wanted)


def test_compiled_exported_checkpointed_and_pickled(build, family, batch, step, close):
    encoder, (hidden, mask, gradient) = build(**family), batch()
    expected, stored = step(encoder, hidden, mask, gradient), io.BytesIO()
    torch.export.save(torch.export.export(encoder, (hidden, mask, False)), stored)
    close(step(torch.export.load(stored).module(), hidden, mask, gradient)[1], expected[1])
    torch.compiler.reset()
    for found in (
        step(
            torch.compile(encoder, fullgraph=True, dynamic=True, backend="aot_eager"), hidden, mask, gradient
        ),
        step(encoder, hidden, mask, gradient, checkpoint_activations=True),
        step(copy.deepcopy(encoder), hidden, mask, gradient),
    ):
        for actual, wanted in zip(found, expected, strict=True):
            close(actual, wanted)


def test_a_state_dict_has_each_parameter_once(build, make_config, family):
    encoder, other = build(**family), BertEncoder(make_config(**family))
    assert list(encoder.state_dict()) == [name for name, _ in encoder.named_parameters()]
    other.load_state_dict(encoder.state_dict())
    assert all(map(torch.equal, encoder.parameters(), other.parameters()))


def test_berts_weights_do_not_load_into_another_form(make_config):
    loaded = BertEncoder(make_config(model_type="modernbert")).load_state_dict(
        BertEncoder(make_config()).state_dict(), strict=False
    )
    assert "layer.1.attention.prenorm.weight" in loaded.missing_keys
    assert "layer.1.attention.self.Bqkv" in loaded.unexpected_keys


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "modernbert", "mlp_dropout": 0.1}, "does not implement mlp_dropout"),
        (
            {"model_type": "mpnet", "unpad": True},
            "unpad is for BERT's layers, but these have a relative bias",
        ),
        ({"model_type": "nomic_bert", "hidden_size": 66}, "heads of 33 features"),
    ],
)
def test_refusals(make_config, fields, message):
    with pytest.raises(InputError, match=message):
        BertEncoder(make_config(**fields))


def test_a_layer_alone_lacks_the_relative_bias(make_config, batch):
    with pytest.raises(ValueError, match="relative bias that its encoder holds"):
        BertLayer(make_config(model_type="mpnet"))(*batch()[:2])
