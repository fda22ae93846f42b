import copy
import io
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bert_parity.encoders.pytorch import BertEncoder


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_compute_in_half_precision(build, batch, step, same, close, device, dtype):
    encoder, (hidden, mask, gradient), half = build().to(device), batch(device), getattr(torch, dtype)
    with torch.autocast(device, half):
        found = step(encoder, hidden, mask, gradient)
    assert {tensor.dtype for tensor in found} == {torch.float32}
    expected = step(copy.deepcopy(encoder).to(half), hidden.to(half), mask, gradient)
    same([tensor.to(half) for tensor in found[:2]], expected[:2])
    for actual, wanted in zip(found[2:], expected[2:], strict=True):
        close(actual, wanted, dtype)
    assert not torch.equal(found[2], found[2].to(half).float())
    encoder.compute_dtype = half
    same(step(encoder, hidden, mask, gradient), found)


def test_loss_scaling_sees_overflow_and_recovers(build, batch, device):
    encoder, (hidden, mask, gradient) = build().to(device), batch(device)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**15, backoff_factor=2.0**-10)
    weight, changed = encoder.layer[0].attention.self.Wqkv, []
    for _ in range(2):
        before = weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = (encoder(hidden, mask)[-1] * gradient.clamp(-1, 1)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(weight, before))
    assert changed == [False, True] and weight.isfinite().all()


def test_gradients_accumulate(build, batch, step, close):
    encoder, (hidden, mask, gradient) = build(), batch()
    for half in (slice(0, 2), slice(2, 4)):
        encoder(hidden[half], mask[half])[-1].backward(gradient[half])
    for parameter, expected in zip(
        encoder.parameters(), step(encoder, hidden, mask, gradient)[2:], strict=True
    ):
        close(parameter.grad, expected)


@pytest.mark.parametrize("frozen", ["layer.0", "weight", "bias", "qkv"])
def test_frozen_parameters_get_no_gradient(build, batch, step, frozen):
    encoder, (hidden, mask, gradient) = build(), batch()
    expected = step(encoder, hidden, mask, gradient)[2:]
    for name, parameter in encoder.named_parameters():
        parameter.requires_grad_(frozen not in name)
    encoder(hidden, mask)[-1].backward(gradient)
    for (name, parameter), wanted in zip(encoder.named_parameters(), expected, strict=True):
        assert parameter.grad is None if frozen in name else torch.equal(parameter.grad, wanted)


def test_dropout_follows_the_seed_and_stops_in_evaluation(build, batch, device):
    encoder, (hidden, mask, _) = build(0.1).to(device), batch(device)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs += [encoder(hidden, mask)[-1], encoder(hidden, mask)[-1]]
    assert [torch.equal(outputs[0], output) for output in outputs[1:]] == [False, True, False, False, False]
    state = torch.get_rng_state()
    assert torch.equal(encoder.eval()(hidden, mask)[-1], encoder(hidden, mask, dropout_key=4)[-1])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("how", ["argument", "reentrant", "not reentrant"])
def test_checkpointing_replays_the_same_dropout(build, batch, step, same, device, how):
    encoder, (hidden, mask, gradient) = build(0.25).to(device), batch(device)
    torch.manual_seed(1)
    expected = step(encoder, hidden, mask, gradient)
    torch.manual_seed(1)
    hidden.requires_grad_()
    if how == "argument":
        widths = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: widths.add(x.shape) or x, lambda x: x):
            (output,) = encoder(hidden, mask, checkpoint_activations=True)
        assert (15, 64) in widths and (15, 96) not in widths
    else:
        output = checkpoint(lambda x: encoder(x, mask)[-1], hidden, use_reentrant=how == "reentrant")
    output.backward(gradient)
    same([output, hidden.grad, *(parameter.grad for parameter in encoder.parameters())], expected)


def test_copies_and_resumed_runs_reach_the_same_bits(build, batch, same):
    hidden, mask, gradient = batch()

    def train(encoder, state=None):
        optimizer = torch.optim.AdamW(encoder.parameters())
        if state:
            optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
            torch.set_rng_state(state["generator"])
        for _ in range(2):
            optimizer.zero_grad()
            encoder(hidden, mask)[-1].backward(gradient)
            optimizer.step()
        return {
            "model": encoder.state_dict(),
            "optimizer": optimizer.state_dict(),
            "generator": torch.get_rng_state(),
        }

    encoder, file = build(0.1), io.BytesIO()
    torch.save(train(encoder), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    resumed = BertEncoder(encoder.config)
    resumed.load_state_dict(state["model"])
    others = [resumed, copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))]
    expected = list(train(encoder, state)["model"].values())
    for other in others:
        same(list(train(other, state)["model"].values()), expected)


def test_building_on_the_meta_device_and_functional_calls(build, batch, same):
    encoder, (hidden, mask, _) = build(), batch()
    with torch.device("meta"):
        empty = BertEncoder(encoder.config)
    same(
        torch.func.functional_call(empty, dict(encoder.named_parameters()), (hidden, mask)),
        encoder(hidden, mask),
    )
    empty.load_state_dict(encoder.state_dict(), assign=True)
    same(empty(hidden, mask), encoder(hidden, mask))


def test_a_wrapped_dense_layer_is_not_skipped_in_silence(build, batch):
    encoder = build()
    encoder.layer[0].output.dense = torch.nn.Sequential(encoder.layer[0].output.dense)
    with pytest.raises(TypeError, match="would not call"):
        encoder(*batch()[:2])
