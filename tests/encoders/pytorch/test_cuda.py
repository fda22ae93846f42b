"""Streams and graphs."""

import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu

SLEEP_CYCLES = 50_000_000


@pytest.fixture
def packed(batch, cuda):
    hidden, _, gradient = batch(cuda)
    return hidden.flatten(0, 1), torch.tensor([0, 9, 9, 28], device=cuda), gradient.flatten(0, 1)


def packed_step(encoder, tokens, offsets, gradient):
    output = encoder.forward_packed(tokens, offsets)[-1]
    return [output, *torch.autograd.grad(output, list(encoder.parameters()), gradient)]


def test_a_call_is_ordered_with_its_side_stream(build, packed, same, cuda):
    encoder, (tokens, offsets, gradient) = build().to(cuda), packed
    expected, late = packed_step(encoder, tokens, offsets, gradient), torch.zeros_like(tokens)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        found = packed_step(encoder, late.copy_(tokens), offsets, gradient)
    torch.cuda.synchronize()
    same(found, expected)


def test_a_packed_step_never_waits_for_the_device(build, packed, cuda):
    encoder = build(0.1).to(cuda)
    packed_step(encoder, *packed)
    torch.cuda.synchronize()
    torch.cuda._sleep(10 * SLEEP_CYCLES)
    asleep = torch.cuda.current_stream().record_event()
    packed_step(encoder, *packed)
    assert not asleep.query()


def test_a_captured_training_step_draws_fresh_dropout(build, batch, step, close, cuda):
    encoder, tensors, stream = build(0.25).to(cuda), batch(cuda), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(encoder, *tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = step(encoder, *tensors)
    torch.cuda.synchronize()  # A capture writes the generator's seed on its own stream.
    torch.manual_seed(1)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append([tensor.detach().clone() for tensor in captured])
    assert not torch.equal(replays[0][0], replays[1][0])
    torch.manual_seed(1)
    for actual, expected in zip(replays[0], step(encoder, *tensors), strict=True):
        close(actual, expected)


@pytest.mark.parametrize("additive", [False, True])
def test_replay_follows_new_inputs_masks_and_weights(build, batch, close, cuda, additive):
    encoder, (hidden, mask, _) = build(0.1).to(cuda).half().eval(), batch(cuda)
    form = (lambda keep: (1 - keep) * -10000.0) if additive else (lambda keep: keep)
    replay = encoder.capture(hidden.half(), form(mask if additive else torch.ones_like(mask)))
    for keep in (mask, 1 - mask):
        hidden = torch.randn_like(hidden).half()
        encoder.layer[0].output.dense.weight.data.neg_()
        close(replay(hidden, form(keep)), encoder(hidden, keep)[-1], "float16")
    with pytest.raises(ValueError, match="captured for"):
        replay(hidden[:1], form(mask[:1]))
    with pytest.raises(ValueError, match="eval"):
        encoder.train().capture(hidden, mask)


def test_tensors_left_on_the_host_are_named(build, batch, cuda):
    hidden, mask, _ = batch(cuda)
    with pytest.raises(ValueError, match="qkv_weight is on the host"):
        build()(hidden, mask)
    with pytest.raises(ValueError, match="different devices"):
        build().to(cuda)(hidden, mask.cpu())


COLD_CAPTURE = """
import torch
from bert_parity.encoders.pytorch import BertConfig, BertEncoder

encoder = BertEncoder(BertConfig(50, 64, 1, 2, 96)).cuda().eval()
hidden, mask = torch.randn(2, 7, 64).cuda(), torch.ones(2, 7).int().cuda()
expected = encoder(hidden, mask)[-1]
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    output = encoder(hidden, mask)[-1]
graph.replay()
torch.testing.assert_close(output, expected)
"""


def test_a_kernel_can_be_loaded_during_a_capture(cuda):
    """A full batch is packed only under capture, so the warm-up has not loaded the kernel that packs."""
    run = subprocess.run([sys.executable, "-c", COLD_CAPTURE], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
