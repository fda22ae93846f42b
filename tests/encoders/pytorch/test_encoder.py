import gc
import subprocess
import sys
import weakref

import pytest
import torch

from bert_parity.encoders.pytorch.bridge import TorchBridge
from bert_parity.encoders.recording import recording


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("key", [None, 2**63 - 5])
def test_outputs_and_gradients_match_plain_code(build, batch, step, reference, close, device, dtype, key):
    encoder = build(0.25).to(device, getattr(torch, dtype)).train(key is not None)
    hidden, mask, gradient = batch(device)
    hidden = hidden.to(getattr(torch, dtype))
    found = step(encoder, hidden, mask, gradient, dropout_key=key)
    for actual, expected in zip(found, reference(encoder, hidden, mask, gradient, key), strict=True):
        assert actual.dtype == hidden.dtype
        close(actual, expected, dtype)
    assert not found[0][mask == 0].any() and not found[1][mask == 0].any()


def test_padded_rows_may_hold_anything(build, batch, step, same, device):
    encoder, (hidden, mask, gradient) = build().to(device), batch(device)
    expected = step(encoder, hidden, mask, gradient)
    hidden[mask == 0] = gradient[mask == 0] = torch.nan
    same(step(encoder, hidden, mask, gradient), expected)


@pytest.mark.parametrize("shape", [(2, 5), (0, 5), (2, 0)])
def test_a_batch_without_tokens_gives_zeros(build, step, device, shape):
    hidden = torch.randn(*shape, 64, device=device)
    found = step(build().to(device), hidden, torch.zeros(shape, dtype=torch.int32, device=device), hidden)
    assert found[0].shape == hidden.shape and not any(tensor.any() for tensor in found)


def test_every_layer_is_returned_and_differentiable(build, batch, same):
    encoder, (hidden, mask, _) = build(), batch()
    outputs = encoder(hidden, mask)
    same(outputs, [first := encoder.layer[0](hidden, mask), encoder.layer[1](first, mask)])
    outputs[0].square().sum().backward()
    assert (
        encoder.layer[0].output.dense.weight.grad.any() and encoder.layer[1].output.dense.weight.grad is None
    )


def test_a_full_batch_is_one_node_for_each_layer(build, batch):
    hidden, mask, _ = batch()
    output = build()(hidden, torch.ones_like(mask))[-1]  # Under PyTorch 2.11 its nodes die with it.
    node, count = output.grad_fn, 0
    while node is not None:
        node, count = node.next_functions[0][0], count + 1
    assert count == 2


def test_the_output_can_be_changed_in_place(build, batch, step, same):
    encoder, (hidden, _, gradient) = build(), batch()
    expected = step(encoder, hidden, None, 2 * gradient)
    encoder(hidden, None)[-1].mul_(2).backward(gradient)
    same([parameter.grad for parameter in encoder.parameters()], expected[2:])


@pytest.mark.parametrize("offset_dtype", [torch.int32, torch.int64])
def test_packed_input_with_spare_rows(build, batch, step, close, device, offset_dtype):
    encoder, (hidden, mask, gradient) = build(0.25).to(device), batch(device)
    expected = step(encoder, hidden, mask, gradient, dropout_key=3)
    kept, spare = mask.bool(), torch.ones(2, 64, device=device)
    tokens = torch.cat([hidden[kept], spare]).requires_grad_()
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).to(offset_dtype)
    (output,) = encoder.forward_packed(tokens, offsets, dropout_key=3)
    output.backward(torch.cat([gradient[kept], spare]))
    close(output[:-2], expected[0][kept])
    close(tokens.grad[:-2], expected[1][kept])
    assert not output[-2:].any() and not tokens.grad[-2:].any()
    for parameter, wanted in zip(encoder.parameters(), expected[2:], strict=True):
        close(parameter.grad, wanted)


def test_transposed_and_unaligned_views_give_the_same_bits(build, batch, step, same, device):
    encoder, tensors = build().to(device), batch(device)
    expected = step(encoder, *tensors)
    for parameter in encoder.parameters():
        shifted = torch.cat([parameter.data.flatten()[:1], parameter.data.flatten()])[1:]
        parameter.data = parameter.data.T.contiguous().T if parameter.ndim == 2 else shifted
    same(step(encoder, *(x.transpose(0, 1).contiguous().transpose(0, 1) for x in tensors)), expected)


def test_the_host_waits_once_for_a_mask_and_never_for_offsets(build, batch, monkeypatch):
    encoder, (hidden, mask, gradient), reads = build(0.1), batch(), []
    read = TorchBridge.read
    monkeypatch.setattr(TorchBridge, "read", lambda self, tensor: reads.append(1) or read(self, tensor))
    encoder.forward_packed(hidden[0], torch.tensor([0, 3, 7]))[-1].backward(gradient[0])
    assert not reads
    encoder(hidden, mask)[-1].backward(gradient)
    assert len(reads) == 1


def test_saved_tensors_are_freed_by_backward_and_absent_without_gradients(build, batch):
    encoder, (hidden, mask, gradient), saved = build(), batch(), []

    def remember(tensor):
        if tensor.shape[-1] == 96 and not isinstance(tensor, torch.nn.Parameter):
            saved.append(weakref.ref(tensor))
        return tensor

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
            with torch.no_grad():
                encoder(hidden, mask)
            assert not saved
            output = encoder(hidden, mask)[-1]
        assert saved and all(tensor() is not None for tensor in saved)
        output.backward(gradient)
        assert all(tensor() is None for tensor in saved)
    finally:
        gc.enable()


def test_recording_shows_real_rows_and_changes_nothing(build, batch, step, same, device):
    encoder, (hidden, mask, gradient), seen = build(0.25).to(device), batch(device), {}
    with recording(lambda layer, name, direction, array: seen.update({(layer, name, direction): array})):
        found = step(encoder, hidden, mask, gradient, dropout_key=1)
    assert len(seen) == 2 * 2 * 8 and {len(array) for array in seen.values()} == {int(mask.sum())}
    assert (seen[1, "output", "forward"] == found[0][mask == 1].detach().cpu().numpy()).all()
    assert (seen[0, "input", "backward"] == found[1][mask == 1].cpu().numpy()).all()
    seen.clear()
    same(step(encoder, hidden, mask, gradient, dropout_key=1), found)
    assert not seen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, mask: (x[..., :32], mask), r"expected \[\.\.\., 64\]"),
        (lambda x, mask: (x[0], mask), "expected .batch, length, hidden"),
        (lambda x, mask: (x[0], None), "expected .batch, length"),
        (lambda x, mask: (x.double(), mask), "float64"),
        (lambda x, mask: (x.long(), None), "int64"),
        (lambda x, mask: (x.to("meta"), None), "not on meta"),
    ],
)
def test_bad_input_is_refused(build, batch, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()(*change(*batch()[:2]))


def test_bad_keys_offsets_and_second_derivatives_are_refused(build, batch):
    encoder, (hidden, mask, _) = build(0.1), batch()
    with pytest.raises(ValueError, match="dropout_key"):
        encoder(hidden, mask, dropout_key=-1)
    with pytest.raises(ValueError, match="offsets must rise"):
        encoder.forward_packed(hidden[0], torch.tensor([0, 8]))
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(encoder(hidden.requires_grad_(), mask)[-1].sum(), hidden, create_graph=True)


def test_importing_brings_no_other_framework():
    code = "import sys, bert_parity.encoders.pytorch.functional; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torch" in modules and not {"paddle", "cupy", "transformers"} & set(modules)
