import copy
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from bert_parity.encoders.paddle import BertEncoder, health, memory
from bert_parity.encoders.paddle.memory import to_numpy, to_tensor
from bert_parity.kernels.backends import use_backend
from bert_parity.kernels.core.buffer import NUMPY_DTYPES

pytestmark = pytest.mark.paddle


def stock_twin(encoder):
    """Paddle's own encoder with the same weights, and where each of our parameters lies in it."""
    layer = paddle.nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, activation="gelu")
    stock, parts = paddle.nn.TransformerEncoder(layer, 2), []
    for layer in stock.layers:
        attention = layer.self_attn
        layer.norm1._epsilon = layer.norm2._epsilon = 1e-12
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        parts += [[module.weight for module in projections], [module.bias for module in projections]]
        for module in (attention.out_proj, layer.norm1, layer.linear1, layer.linear2, layer.norm2):
            parts += [[module.weight], [module.bias]]
    for ours, theirs in zip(encoder.parameters(), parts, strict=True):
        values = [ours.numpy()] if len(theirs) == 1 else [part.T for part in np.split(ours.numpy(), 3)]
        for parameter, value in zip(theirs, values, strict=True):
            parameter.set_value(np.ascontiguousarray(value))
    return stock, parts


def test_outputs_and_gradients_match_the_stock_encoder(build, arrays, step, close):
    encoder, (hidden, mask, gradient) = build(hidden_act="gelu_erf"), arrays
    stock, parts = stock_twin(encoder)
    x = to_tensor(hidden, stop_gradient=False)
    output = stock(x, to_tensor((mask[:, None, None] - 1) * np.float32(1e4)))
    output.backward(to_tensor(gradient))
    expected = [output.numpy() * mask[..., None], x.grad.numpy()]
    for theirs in parts:
        found = [parameter.grad.numpy() for parameter in theirs]
        expected.append(found[0] if len(found) == 1 else np.concatenate([part.T for part in found]))
    for actual, wanted in zip(step(encoder, *arrays), expected, strict=True):
        close(actual, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_dtype_matches_float32_on_the_host(build, arrays, step, close, device, dtype):
    hidden, mask, gradient = arrays
    halves = hidden.astype(NUMPY_DTYPES[dtype]), mask, gradient.astype(NUMPY_DTYPES[dtype])
    found = step(build(0.25, dtype), *halves, dropout_key=3)
    paddle.set_device("cpu")
    with use_backend("auto"):
        expected = step(build(0.25), *arrays, dropout_key=3)
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.dtype.name == dtype
        close(actual, wanted, dtype)


def test_new_parameters_follow_the_seed_and_the_default_dtype(make_config, device):
    paddle.set_default_dtype(np.float16)
    weights = []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        layer = BertEncoder(make_config()).layers[1]
        weights.append(layer.attention.fmha.Wqkv.numpy())
    assert np.array_equal(weights[0], weights[1]) and not np.array_equal(weights[0], weights[2])
    assert weights[0].dtype == np.float16 and abs(weights[0].astype(np.float32).std() - 0.15) < 0.01
    assert (layer.output.layer_norm.weight.numpy() == 1).all() and not layer.output.dense.bias.numpy().any()
    assert "norm" in layer.output.layer_norm.weight.name and ".b_" in layer.attention.fmha.Bqkv.name


def test_every_form_of_a_mask_gives_the_same_bits(build, arrays, step, same, device):
    encoder, (hidden, mask, gradient) = build(), arrays
    expected, additive = step(encoder, *arrays), (mask - 1) * 1e4
    forms = [mask.astype(name) for name in ("bool", "uint8", "int64", "float16", NUMPY_DTYPES["bfloat16"])]
    for form in (*forms, additive, additive[:, None, None].astype("float32")):
        same(step(encoder, hidden, form, gradient), expected)
    same(step(encoder, hidden, None, gradient), step(encoder, hidden, np.ones_like(mask), gradient))
    with pytest.raises(ValueError, match="ambiguous"):
        step(encoder, hidden, mask * 0.0, gradient)


def test_a_batch_without_tokens_gives_zeros(build, arrays, step, device):
    hidden, mask, _ = arrays
    assert not any(array.any() for array in step(build(), hidden, mask * 0, hidden))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_packed_input_with_spare_rows(build, arrays, step, close, device, dtype):
    encoder, (hidden, mask, gradient) = build(0.25), arrays
    expected, kept = step(encoder, *arrays, dropout_key=3), mask == 1
    tokens, d_tokens = (np.concatenate([array[kept], hidden[0, :2]]) for array in (hidden, gradient))
    offsets = np.cumsum([0, *mask.sum(1)]).astype(dtype)
    found = step(encoder, tokens, offsets, d_tokens, encoder.forward_packed, dropout_key=3)
    for actual, wanted in zip(found[:2], expected, strict=False):
        close(actual[:-2], wanted[kept])
        assert not actual[-2:].any()
    for actual, wanted in zip(found[2:], expected[2:], strict=True):
        close(actual, wanted)


def test_transposed_views_give_the_same_bits(build, arrays, same, device):
    encoder, (hidden, mask, _) = build(), arrays
    views = to_tensor(hidden.transpose(1, 0, 2)).transpose([1, 0, 2]), to_tensor(mask.T).transpose([1, 0])
    assert not views[0].is_contiguous()
    same([to_numpy(encoder(*views)[0])], [to_numpy(encoder(to_tensor(hidden), to_tensor(mask))[0])])


@pytest.mark.gpu
def test_a_call_is_ordered_with_its_side_stream(build, arrays, same):
    if not paddle.is_compiled_with_cuda():
        pytest.skip("needs a GPU build of Paddle")
    paddle.set_device("gpu:0")
    encoder, tensors, stream = (
        build(),
        [to_tensor(array) for array in arrays[:2]],
        paddle.device.cuda.Stream(),
    )
    expected = to_numpy(encoder(*tensors)[0])
    with paddle.device.cuda.stream_guard(stream):
        assert memory.context_on(0).queue.stream == stream.cuda_stream
        output = encoder(*tensors)[0]
    stream.synchronize()
    same([to_numpy(output)], [expected])


def test_master_weights_with_a_compute_dtype(build, arrays, step, same, device):
    encoder, (hidden, mask, gradient) = build(), arrays
    encoder.compute_dtype = paddle.float16
    found = step(encoder, *arrays)
    assert {array.dtype.name for array in found} == {"float32"}
    halves = step(build(dtype="float16"), hidden.astype("float16"), mask, gradient.astype("float16"))
    same([array.astype("float16") for array in found[:2]], halves[:2])
    overflowed = step(encoder, hidden, mask, gradient * 2**15)
    assert np.isfinite(found[2]).all() and not np.isfinite(overflowed[2]).all()


def test_the_state_that_auto_cast_sets_is_followed(build, arrays, step, same, device):
    encoder = build()
    encoder.compute_dtype = "float16"
    expected, encoder.compute_dtype = step(encoder, *arrays), None
    if paddle.get_device() != "cpu":
        with paddle.amp.auto_cast():
            same(step(encoder, *arrays), expected)
        return
    # `auto_cast` turns itself off on the host.
    tracer, levels = paddle.base.framework._dygraph_tracer(), paddle.base.core.AmpLevel
    previous, tracer._amp_level, tracer._amp_dtype = tracer._amp_dtype, levels.O1, "float16"
    try:
        same(step(encoder, *arrays), expected)
    finally:
        tracer._amp_level, tracer._amp_dtype = levels.O0, previous


@pytest.mark.parametrize("frozen", ["layers.0", "weight", "bias"])
def test_frozen_parameters_get_no_gradient(build, arrays, step, device, frozen):
    expected, encoder = step(build(), *arrays), build()
    for name, parameter in encoder.named_parameters():
        parameter.stop_gradient = frozen in name
    names = ["output", "input", *dict(encoder.named_parameters())]
    for name, actual, wanted in zip(names, step(encoder, *arrays), expected, strict=True):
        assert actual is None if frozen in name else np.array_equal(actual, wanted)


def test_an_input_without_a_gradient(build, arrays, step, same):
    encoder, (hidden, mask, gradient) = build(), map(to_tensor, arrays)
    encoder(hidden, mask)[-1].backward(gradient)
    same([parameter.grad.numpy() for parameter in encoder.parameters()], step(build(), *arrays)[2:])


def test_paddle_grad_may_ask_for_some_gradients_only(build, arrays, step, same):
    if paddle.__version__.startswith("2."):
        pytest.skip("a PyLayer of Paddle 2 cannot")
    encoder, (hidden, mask, gradient), expected = build(), map(to_tensor, arrays), step(build(), *arrays)
    hidden.stop_gradient = False
    for tensor, wanted in ((hidden, expected[1]), (encoder.parameters()[3], expected[5])):
        same([paddle.grad(encoder(hidden, mask), tensor, gradient)[0].numpy()], [wanted])


def test_gradients_that_would_be_wrong_are_refused(build, arrays):
    encoder, hidden = build(), to_tensor(arrays[0], stop_gradient=False) * 1
    with pytest.raises((RuntimeError, OSError), match="second derivative"):
        paddle.grad(encoder(hidden), [hidden, *encoder.parameters()], create_graph=True)
    output = encoder(hidden)[-1]
    hidden.scale_(2)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        output.backward()


def test_gradients_accumulate(build, arrays, step, close):
    encoder = build()
    for half in (slice(0, 2), slice(2, 4)):
        hidden, mask, gradient = (to_tensor(array[half]) for array in arrays)
        encoder(hidden, mask)[-1].backward(gradient)
    for parameter, expected in zip(encoder.parameters(), step(build(), *arrays)[2:], strict=True):
        close(parameter.grad.numpy(), expected)


def test_dropout_follows_the_seed_and_stops_in_evaluation(build, arrays, step, same, device):
    encoder, outputs = build(0.1, fused_dropout_add_ln=True, unpad=True, unpad_fmha=True), []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        outputs += [step(encoder, *arrays)[0], step(encoder, *arrays)[0]]
    assert [np.array_equal(outputs[0], output) for output in outputs[1:]] == [
        False,
        True,
        False,
        False,
        False,
    ]
    encoder.eval()
    same(step(encoder, *arrays), step(build(), *arrays))


def test_checkpointing_replays_the_same_dropout(build, arrays, step, same):
    encoder, results = build(0.25), []
    calls = [
        encoder,
        lambda hidden, mask: encoder(hidden, mask, checkpoint_activations=True),
        lambda hidden, mask: [recompute(lambda x: encoder(x, mask)[-1], hidden)],
    ]
    for call in calls:
        paddle.seed(1)
        results.append(step(encoder, *arrays, call))
    same(results[1], results[0])
    same(results[2], results[0])


def test_saved_tensors_are_freed_by_backward_and_absent_without_gradients(build, arrays, monkeypatch):
    encoder, (hidden, mask, gradient), wide = build(), map(to_tensor, arrays), []
    tensor_of = memory.tensor_of

    def watched(buffer):
        if buffer.shape == (15, 96):
            wide.append(weakref.ref(buffer.owner))
        return tensor_of(buffer)

    monkeypatch.setattr(memory, "tensor_of", watched)
    with paddle.no_grad():
        assert encoder(hidden, mask)[-1].stop_gradient and not wide
    output = encoder(hidden, mask)[-1]
    assert wide and all(tensor() is not None for tensor in wide)
    output.backward(gradient)
    assert all(tensor() is None for tensor in wide)


def test_copies_and_saved_weights_give_the_same_bits(build, arrays, step, same, tmp_path):
    encoder = build(0.1)
    paddle.save(encoder.state_dict(), str(tmp_path / "encoder.pdparams"))
    resumed = BertEncoder(encoder.config)
    assert resumed.set_state_dict(paddle.load(str(tmp_path / "encoder.pdparams"))) == ([], [])
    for other in (resumed, copy.deepcopy(encoder)):
        same(step(other, *arrays, dropout_key=1), step(encoder, *arrays, dropout_key=1))


def test_dead_kernels_are_announced(build, arrays, monkeypatch, recwarn):
    build()
    assert health.kernel_problem() is None and not recwarn.list
    monkeypatch.setattr(health, "_add", lambda first, second: first)
    monkeypatch.setattr(health, "_problem", health._problem.__wrapped__)
    with pytest.warns(health.DeadKernelsWarning, match="known sum gives a wrong result"):
        encoder = build(unpad=True)
    with pytest.raises(RuntimeError, match="separate Q, K and V"):
        encoder(*map(to_tensor, arrays[:2]))


def test_importing_brings_no_other_framework():
    code = "import sys, bert_parity.encoders.paddle.functional; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "paddle" in run.stdout.split() and not {"torch", "cupy"} & set(run.stdout.split())
