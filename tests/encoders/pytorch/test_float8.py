"""`compute_dtype="float8"` has one result, however the encoder is run."""

import pytest
import torch

from bert_parity.encoders.pytorch import BertEncoder
from bert_parity.encoders.recording import recording
from bert_parity.kernels import ops
from bert_parity.kernels.backends import use_replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, arrays):
    hidden, mask, gradient = (torch.tensor(array, device=request.param) for array in arrays)

    def step(encoder, call=None, **options):
        x = hidden.clone().requires_grad_()
        output = (encoder.to(request.param) if call is None else call)(
            x, mask, False, dropout_key=1, **options
        )[-1]
        return output, *torch.autograd.grad(output, [x, *encoder.parameters()], gradient)

    return step


def same(first, second):
    return all(map(torch.equal, first, second))


def test_it_errs_by_its_rounding(make_config, run):
    encoder = BertEncoder(make_config(0.1, initializer_range=0.08))
    exact = run(encoder)
    encoder.compute_dtype = "float8"
    for found, expected in zip(run(encoder), exact, strict=True):
        assert found.dtype == expected.dtype and (found - expected).norm() < 2 * 2**-4 * expected.norm()
    assert (run(encoder)[0] - exact[0]).norm() > 2**-7 * exact[0].norm()


def test_replay_checkpointing_hooks_and_recording_change_no_bit(make_config, run):
    encoder = BertEncoder(make_config(0.1), compute_dtype="float8")
    with use_replay(False):
        expected = run(encoder)
    assert all(same(run(encoder), expected) for _ in range(3))
    assert same(run(encoder, checkpoint_activations=True), expected)
    assert same(run(encoder, torch.compile(encoder, backend="aot_eager", fullgraph=True))[:1], expected)
    with recording(lambda *_: None):
        assert same(run(encoder), expected)
    hook = encoder.layer[0].register_forward_hook(lambda *_: None)
    assert same(run(encoder), expected)
    hook.remove()
    encoder.layer[0].register_forward_hook(lambda _, inputs, output: output * 2)
    assert not same(run(encoder), expected)


def test_only_the_first_layer_s_input_is_rounded_by_itself(make_config, arrays, monkeypatch):
    calls, round_rows = [], ops.round_rows
    monkeypatch.setattr(ops, "round_rows", lambda *inputs: calls.append(round_rows(*inputs)))
    encoder = BertEncoder(make_config(num_hidden_layers=3), compute_dtype="float8")
    hidden, mask = map(torch.tensor, arrays[:2])
    training = encoder(hidden, mask)[-1]
    training.sum().backward()
    assert len(calls) == 1
    with torch.no_grad():
        assert torch.equal(encoder(hidden, mask)[-1], training)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "modernbert"}, "post-norm layers"), ({"intermediate_size": 40}, "multiples of 16")],
)
def test_what_it_cannot_compute_is_refused(make_config, arrays, changes, message):
    with pytest.raises(ValueError, match=message):
        BertEncoder(make_config(**changes), compute_dtype="float8")(*map(torch.tensor, arrays[:2]))
