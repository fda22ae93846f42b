import numpy as np
import pytest

from bert_parity.encoders.paddle import BertEncoder
from bert_parity.encoders.paddle.memory import to_numpy, to_tensor
from bert_parity.fixtures.core.errors import InputError

pytestmark = pytest.mark.paddle

FUSED = {"unpad": True, "unpad_fmha": True}


@pytest.mark.parametrize("renamed", [False, True])
def test_norms_answer_to_both_names(build, renamed):
    encoder = build(**FUSED, fused_dropout_add_ln=renamed)
    name = "fused_dropout_add_ln" if renamed else "layer_norm"
    for owner in (encoder.layers[0].attention.output, encoder.layers[0].output):
        assert owner.layer_norm is owner.fused_dropout_add_ln
    assert len(state := encoder.state_dict()) == 24 and f"layers.1.output.{name}.weight" in state
    assert build(**FUSED, fused_dropout_add_ln=not renamed).set_state_dict(state) == ([], [])


@pytest.mark.parametrize(
    ("flags", "out_in"),
    [({"fused_bias_fc": True, "weight_transpose": True}, True), ({"weight_transpose": True}, False)],
)
def test_dense_weights_are_out_in_under_both_flags(build, arrays, step, same, flags, out_in):
    bare, flagged = build(), build(**FUSED, **flags)
    flip = [out_in and name.endswith("dense.weight") for name, _ in bare.named_parameters()]
    for source, target, flipped in zip(bare.parameters(), flagged.parameters(), flip, strict=True):
        target.set_value(np.ascontiguousarray(source.numpy().T) if flipped else source.numpy())
    found = step(flagged, *arrays)
    found[2:] = [array.T if flipped else array for array, flipped in zip(found[2:], flip, strict=True)]
    same(found, step(bare, *arrays))


def test_plain_projections_are_in_out_and_load_from_fused_ones(build, arrays, step, same, close):
    bare, plain, back = build(), build(unpad=False), BertEncoder(build().config)
    assert plain.set_state_dict(bare.state_dict()) == back.set_state_dict(plain.state_dict()) == ([], [])
    key = plain.layers[0].attention.self.key.weight
    assert np.array_equal(key.numpy().T, bare.layers[0].attention.fmha.Wqkv.numpy()[64:128])
    expected = step(bare, *arrays)
    same(step(back, *arrays), expected)
    same(step(plain, *arrays)[:2], expected[:2])
    close(key.grad.numpy().T, expected[2][64:128])

    hidden, mask, gradient = arrays
    computed = step(plain, hidden, (mask[:, None, None] - 1) * np.float32(1e4), gradient)[0]
    close(computed[mask == 1], expected[0][mask == 1])
    assert computed[mask == 0].all()


def test_all_layers_are_packed_and_followed_by_the_padded_last(build, arrays, same):
    hidden, mask = map(to_tensor, arrays[:2])
    padded = [to_numpy(output) for output in build()(hidden, mask, True)]
    expected = [output[arrays[1] == 1] for output in padded] + padded[-1:]
    same([to_numpy(output) for output in build(**FUSED)(hidden, mask, True)], expected)
    assert len(padded) == 2 and len(build(**FUSED)(hidden, mask)) == 1


@pytest.mark.parametrize("unpad_embed", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
def test_upstream_arguments_and_packed_embeddings(build, arrays, step, same, device, unpad_embed, with_mask):
    encoder, (hidden, mask, gradient) = build(**FUSED, unpad_embed=unpad_embed), arrays
    rows, offsets = to_tensor(np.flatnonzero(mask)), to_tensor(np.cumsum([0, *mask.sum(1)]))
    expected = step(build(), *arrays)
    if unpad_embed:
        hidden, expected[1] = hidden[mask == 1], expected[1][mask == 1]

    def call(x, given):
        return encoder(x, given, False, 4, 7, 64, None, rows, None, None, offsets, offsets, None, 7)

    same(step(encoder, hidden, mask if with_mask else None, gradient, call), expected)
    with pytest.raises(ValueError, match="attention_indices"):
        encoder(to_tensor(hidden), None, cu_seqlens=offsets)


@pytest.mark.parametrize("flag", ["pad_fmha", "unpad_fmha", "unpad_embed"])
def test_flags_that_cannot_be_served_are_refused(make_config, flag):
    with pytest.raises(InputError, match=flag):
        BertEncoder(make_config(**{flag: True}))
