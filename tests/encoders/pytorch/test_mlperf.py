import pytest
import torch

from bert_parity.encoders.pytorch import BertConfig, BertEncoder
from bert_parity.fixtures.core.errors import InputError

FUSED = {"unpad": True, "unpad_fmha": True}
LAYOUTS = {
    "fused": (FUSED, ["attention.self.Wqkv", "attention.self.Bqkv", "attention.output.LayerNorm.bias"]),
    "plain": (
        {"unpad": False},
        ["attention.self.query.weight", "attention.self.value.bias", "output.dense.bias"],
    ),
    "apex": ({"fused_mha": True}, ["attention.multi_head_attention.k_weight", "attention.layer_norm.weight"]),
    "gemm": (FUSED | {"fused_gemm_gelu": True}, ["intermediate.dense.weight1", "intermediate.dense.bias2"]),
}


@pytest.fixture
def twins(build):
    """An encoder without flags, and one with them that has loaded its weights."""

    def make(**flags):
        bare, flagged = build(), build(**flags)
        flagged.load_state_dict(bare.state_dict())
        return bare, flagged

    return make


@pytest.mark.parametrize("layout", LAYOUTS)
def test_flags_name_the_parameters_and_state_dicts_move_between_them(build, twins, same, layout):
    flags, names = LAYOUTS[layout]
    bare, flagged = twins(**flags)
    assert {f"layer.1.{name}" for name in names} <= set(dict(flagged.named_parameters()))
    again, back = build(**flags), build()
    again.load_state_dict(flagged.state_dict())
    back.load_state_dict(again.state_dict())
    same(list(back.parameters()), list(bare.parameters()))


def test_upstream_state_dicts_load_inside_a_larger_model(build, same):
    source, target = build(), torch.nn.ModuleDict({"encoder": build()})
    state = {}
    for name, value in source.state_dict(prefix="encoder.").items():
        state[
            name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        ] = value
        if name.endswith("qkv"):
            state |= {name[:-3] + part: view for part, view in zip("qkv", value.chunk(3), strict=True)}
    names = list(state)
    target.load_state_dict(state)
    same(list(target.parameters()), list(source.parameters()))
    assert list(state) == names


def test_a_missing_projection_is_reported(build):
    state = build(unpad=False).state_dict()
    del state["layer.0.attention.self.key.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*layer\.0\.attention\.self\.Wqkv"):
        build().load_state_dict(state)


@pytest.mark.parametrize("flags", [{"unpad": False}, {"fused_mha": True}, {"fused_bias_fc": True}])
def test_padded_modes_add_the_mask_and_compute_every_row(twins, batch, step, reference, close, flags):
    (bare, flagged), (hidden, mask, gradient) = twins(**flags), batch()
    mask[2, 0] = 1
    for additive in ((1 - mask) * -10000.0, mask * 0.0):
        expected = reference(bare, hidden, torch.ones_like(mask), gradient, additive=additive)
        found = step(flagged, hidden, additive, gradient)
        close(found[0], expected[0])
        close(found[1], expected[1])
        close(torch.cat(found[2:8:2]), expected[2])
    assert [output.shape for output in flagged(hidden, additive)] == [hidden.shape] * 2
    with pytest.raises(TypeError, match="added to the scores"):
        flagged(hidden, mask)
    with pytest.raises(ValueError, match="attention_mask has shape"):
        flagged(hidden, additive[:, :1])


def test_unpad_fmha_returns_packed_layers(twins, batch, same):
    (bare, flagged), (hidden, mask, _) = twins(**FUSED), batch()
    for keep in (mask, torch.ones_like(mask)):
        same(flagged(hidden, keep), [output[keep == 1] for output in bare(hidden, keep)])
    same(flagged(hidden, mask.float(), False), bare(hidden, mask, False))
    same(flagged(hidden, mask, checkpoint_activations=True), bare(hidden, mask, False))
    with pytest.raises(ValueError, match="other than 0 and 1"):
        flagged(hidden, (1 - mask) * -10000.0)


def test_unpad_alone_computes_filler_rows_without_attending_to_them(twins, reference, close):
    bare, flagged = twins(unpad=True)
    hidden, positions = torch.randn(3, 40, 64), torch.arange(40)
    mask, rows = positions < torch.tensor([[3], [16], [17]]), positions < torch.tensor([[16], [16], [32]])
    expected = reference(bare, hidden, rows, hidden, additive=~mask * -10000.0)[0]
    close(flagged(hidden, mask.int(), False)[0], expected)
    close(flagged(hidden, mask.int())[-1], expected[rows])


@pytest.mark.parametrize("enable_stream", [False, True])
def test_pad_keeps_every_row(twins, batch, reference, close, enable_stream):
    (bare, flagged), (hidden, mask, gradient) = (
        twins(unpad=True, pad=True, enable_stream=enable_stream),
        batch(),
    )
    mask[2, 0] = 1
    expected = reference(bare, hidden, torch.ones_like(mask), gradient, additive=(1 - mask) * -10000.0)[0]
    close(flagged(hidden, mask, False)[0], expected)
    close(flagged(hidden, mask)[-1], (expected if enable_stream else expected.transpose(0, 1)).flatten(0, 1))


def test_pad_fmha_takes_cumulative_lengths(twins, batch, close):
    (bare, flagged), (hidden, mask, _) = twins(pad_fmha=True, max_seq_length=7), batch()
    packed, tokens = torch.ones_like(hidden), int(mask.sum())
    packed.view(-1, 64)[:tokens] = hidden[mask == 1]
    (output,) = flagged(packed, torch.tensor([0, 7, 12, 12, 15], dtype=torch.int32), False)
    assert output.shape == hidden.shape
    close(output.view(-1, 64)[:tokens], bare(hidden, mask)[-1][mask == 1])
    with pytest.raises(ValueError, match="offsets"):
        flagged(packed, mask)


@pytest.mark.parametrize(
    "fields",
    [{"unpad_fmha": True}, {"unpad": True, "fused_mha": True}, {"unpad": "false"}, {"hidden_size": 512}],
)
def test_configs_that_cannot_be_served_are_refused(make_config, fields):
    with pytest.raises(InputError):
        BertEncoder(make_config(**fields))


def test_gelu_is_tanh_for_mlperf_and_erf_for_hugging_face(build, batch, reference, close, tmp_path):
    hidden, mask, gradient = batch()
    for fields, form, other in (({}, "tanh", "none"), ({"model_type": "bert"}, "none", "tanh")):
        (tmp_path / "config.json").write_text(build(**fields).config.to_json_string())
        encoder = BertEncoder(BertConfig.from_json_file(tmp_path / "config.json"))
        output = encoder(hidden, mask)[-1]
        close(output, reference(encoder, hidden, mask, gradient, approximate=form)[0])
        with pytest.raises(AssertionError):
            close(output, reference(encoder, hidden, mask, gradient, approximate=other)[0])


def test_a_plain_tensor_assigned_to_wqkv_keeps_training(build, batch):
    encoder, (hidden, mask, gradient) = build(), batch()
    attention, value = encoder.layer[0].attention.self, torch.randn(192, 64)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
    attention.Wqkv = value.clone()
    assert isinstance(attention.Wqkv, torch.nn.Parameter) and torch.equal(attention.Wk, value[64:128])
    encoder(hidden, mask)[-1].backward(gradient)
    optimizer.step()
    assert not torch.equal(attention.Wqkv, value)
    with pytest.raises(ValueError, match="shape"):
        attention.Wqkv = value.T
