"""Faults in masks, axes and ranges, each on a batch that shows it."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bert_parity.fixtures import BertConfig, generate_fixture
from bert_parity.fixtures.scenarios.call import Call

torch = pytest.importorskip("torch")
HEADS = 4


def split(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def join(x):
    return x.transpose(1, 2).flatten(2)


def attention(keep=lambda keep, at: keep, penalty=None, softmax=None, split=split, join=join):
    """Correct, but for the parts that are given."""

    def attend(q, k, v, mask):
        hidden = ~keep(mask[:, None, None, :] != 0, torch.arange(mask.shape[1]))
        scores = split(q) @ split(k).mT / math.sqrt(q.shape[-1] / HEADS)
        scores = scores + hidden.to(q.dtype) * (penalty or torch.finfo(q.dtype).min / 2)
        return join((softmax(scores) if softmax else scores.softmax(-1)) @ split(v))

    return attend


def across_the_batch(q, k, v, mask):
    return attention()(*(x.transpose(0, 1) for x in (q, k, v)), torch.ones_like(mask.T)).transpose(0, 1)


class SquaringNorm(torch.nn.LayerNorm):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight + self.bias


class Int8Linear(torch.nn.Linear):
    def forward(self, x):
        step = x.abs().max() / 127
        return super().forward((x / step).round() * step)


def port(attend=None, norm=torch.nn.LayerNorm, linear=torch.nn.Linear):
    class Layer(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            size, inner = config.hidden_size, config.intermediate_size
            self.query, self.key, self.value, self.attention_output = (linear(size, size) for _ in range(4))
            self.ffn_in, self.ffn_out = linear(size, inner), linear(inner, size)
            self.attention_norm, self.ffn_norm = (norm(size, config.layer_norm_eps) for _ in range(2))

        def forward(self, x, mask):
            context = (attend or attention())(self.query(x), self.key(x), self.value(x), mask)
            x = self.attention_norm(x + self.attention_output(context))
            return self.ffn_norm(x + self.ffn_out(torch.nn.functional.gelu(self.ffn_in(x))))

    return Layer


@pytest.fixture(scope="module")
def batches():
    plain = generate_fixture(BertConfig(50, 64, 1, HEADS, 96, "gelu_erf"), [9, 14, 5, 12], seed=2)
    outlier = plain.hidden_states.copy()
    outlier[:, ::2, 3] = 400
    blind = {
        name: plain.weights[name] * (np.arange(64) != 3)
        for name in plain.weights
        if "weight" in name and name.split(".")[2] in ("query", "key")
    }
    return {
        "plain": plain,
        "left": replace(plain, mask=plain.mask[:, ::-1]),
        "sharp": replace(plain, hidden_states=plain.hidden_states * 7),
        "outlier": replace(plain, hidden_states=outlier, weights={**plain.weights, **blind}),
    }


# Fault: (the port, its batch, its cause, words of its description).
FAULTS = {
    "lengths": (
        port(attention(lambda keep, at: at < keep.sum(-1, True))),
        "left",
        "mask-as-lengths",
        "first",
    ),
    "first-mask": (port(attention(lambda keep, _: keep[:1])), "plain", "mask-other-sequence", "of the first"),
    "mask-along-heads": (
        port(attention(lambda keep, _: keep.transpose(0, 1))),
        "plain",
        "mask-other-sequence",
        "along the heads",
    ),
    "weak": (port(attention(penalty=-40)), "sharp", "mask-weak", "only -40"),
    "no-maximum": (
        port(attention(softmax=lambda s: s.exp() / s.exp().sum(-1, True))),
        "sharp",
        "softmax-overflow",
        "largest score",
    ),
    "joined": (
        port(attention(join=lambda x: x.reshape(len(x), x.shape[2], -1))),
        "plain",
        "swapped-axes",
        "joined without",
    ),
    "split": (
        port(attention(split=lambda x: x.view(len(x), HEADS, x.shape[1], -1))),
        "plain",
        "swapped-axes",
        "split without",
    ),
    "batch-second": (port(across_the_batch), "plain", "swapped-axes", "batch and sequence"),
    "squares": (port(norm=SquaringNorm), "outlier", "norm-overflow", "float16 in its squares"),
    "int8": (
        port(linear=Int8Linear),
        "plain",
        "reduced-precision",
        "int8 rounds the input, with one scale for",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(run, batches, fault):
    target, batch, cause, words = FAULTS[fault]
    dtype = "float16" if fault == "squares" else "float32"
    right, wrong = run(port(), target, fixture=batches[batch], dtype=dtype, forward_only=True).targets
    assert (right.status, wrong.cause) == ("passed", cause)
    assert words in wrong.findings[0].detail


def test_a_nan_that_no_overflow_explains_is_not_called_one(run, batches):
    target = port(attention(softmax=lambda scores: scores.softmax(-1) * scores.sqrt()[..., :1]))
    assert run(target, fixture=batches["sharp"], forward_only=True).targets[0].cause == "non-finite"


def test_a_mask_that_is_kept_from_an_earlier_call_is_named(run, batches):
    def build(config):
        masks = {}
        return port(lambda q, k, v, mask: attention()(q, k, v, masks.setdefault(mask.shape, mask)))(config)

    assert (
        run(build, fixture=batches["plain"].with_call(Call(other_call="before"))).targets[0].cause
        == "stale-state"
    )


def test_a_buffer_that_a_later_forward_pass_overwrote_is_named(run, batches):
    class SharingLinear(torch.nn.Linear):
        def forward(self, x):
            buffer = vars(self).setdefault("buffers_by_shape", {}).setdefault(x.shape, torch.empty_like(x))
            buffer.data.copy_(x)
            weights_share = buffer @ self.weight.T
            return x @ self.weight.detach().T + self.bias + (weights_share - weights_share.detach())

    plain = batches["plain"]
    assert run(port(linear=SharingLinear), fixture=plain).passed
    (result,) = run(port(linear=SharingLinear), fixture=plain.with_call(Call(other_call="between"))).targets
    assert result.cause == "stale-state" and "later forward pass" in result.findings[0].detail
