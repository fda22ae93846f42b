import itertools

import pytest
import torch
from torch.nn import functional as stock

from bert_parity.encoders.ops.primitives import Attention
from bert_parity.encoders.pytorch import functional
from bert_parity.encoders.pytorch.bridge import BRIDGE
from bert_parity.kernels.core.dropout import attention_keep, hidden_keep, keep_scale


@pytest.fixture
def agree(close, device):
    """Compares a fused function with a plain one in float64, on random inputs of the given shapes."""

    def check(fused, plain, *shapes):
        exact = [torch.randn(shape).double().requires_grad_() for shape in shapes]
        given = [x.detach().float().to(device).requires_grad_() for x in exact]
        output, expected = fused(*given), plain(*exact)
        gradient = torch.randn_like(output)
        untouched = gradient.clone()
        output.backward(gradient)
        expected.backward(gradient.cpu().double())
        assert torch.equal(gradient, untouched)
        close(output, expected)
        for actual, wanted in zip(given, exact, strict=True):
            close(actual.grad, wanted.grad)

    return check


def plain_attention(query, key, value, query_offsets, key_offsets, mask=None, scale=32**-0.5, rate=0.0):
    output = torch.zeros_like(query)
    spans = (
        itertools.starmap(slice, itertools.pairwise(offsets)) for offsets in (query_offsets, key_offsets)
    )
    for sequence, (rows, columns) in enumerate(zip(*spans, strict=True)):
        scores = torch.einsum("qhd,khd->hqk", query[rows], key[columns]) * scale
        if mask is not None:
            scores = scores + mask[sequence, :, : scores.shape[1], : scores.shape[2]]
        keep = torch.from_numpy(attention_keep(7, 2, rate, sequence, *scores.shape)) * keep_scale(rate)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * keep, value[columns])
    return output


def test_cross_attention_with_mask_dropout_and_int64_offsets(agree, device):
    offsets, mask = ([0, 3, 4, 9], [0, 6, 8, 12]), torch.randn(3, 2, 5, 6)
    tensors = [torch.tensor(values, device=device) for values in offsets]
    options = {"mask": mask.to(device), "scale": 0.3, "dropout": 0.25, "dropout_key": 7, "site": 2}
    agree(
        lambda *qkv: functional.attention(*qkv, *tensors, **options),
        lambda *qkv: plain_attention(*qkv, *offsets, mask, 0.3, 0.25),
        *[(10, 2, 32), (12, 2, 32), (12, 2, 32)],
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_attention_on_one_qkv_tensor(agree, device, interleaved):
    offsets = [0, 3, 9]
    tensor = torch.tensor(offsets, dtype=torch.int32, device=device)

    def fused(qkv):
        if interleaved:
            return BRIDGE.apply(
                Attention("float32", interleaved=True), (qkv, None, None, tensor, None, None)
            )[0]
        return functional.attention_qkv(qkv, tensor)

    shape = (9, 2, 3, 32) if interleaved else (9, 3, 2, 32)
    agree(fused, lambda qkv: plain_attention(*qkv.unbind(1 + interleaved), offsets, offsets), shape)


def test_attention_on_padded_batches_and_views(agree):
    agree(
        lambda *qkv: functional.attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
        stock.scaled_dot_product_attention,
        *[(3, 2, 4, 32), (3, 2, 6, 32), (3, 2, 6, 32)],
    )


ACTIVATIONS = {
    None: lambda x: x,
    "gelu_erf": stock.gelu,
    "gelu_tanh": lambda x: stock.gelu(x, approximate="tanh"),
    "relu": stock.relu,
    "swish": stock.silu,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(agree, activation):
    agree(
        lambda *tensors: functional.linear(*tensors, activation=activation),
        lambda *tensors: ACTIVATIONS[activation](stock.linear(*tensors)),
        *[(2, 5, 8), (24, 8), (24,)],
    )


def test_linear_with_a_transposed_weight_and_no_bias(agree):
    agree(lambda x, weight: functional.linear(x, weight, transposed=True), torch.matmul, (5, 8), (8, 24))


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("with_residual", [False, True])
def test_dropout_add_layer_norm(agree, rate, with_residual):
    keep = torch.stack([torch.from_numpy(hidden_keep(7, 0, rate, index, 5, 32)) for index in range(2)])

    def fused(x, weight, bias, residual=None):
        return functional.dropout_add_layer_norm(
            x, residual, weight, bias, eps=0.1, dropout=rate, dropout_key=7
        )

    def plain(x, weight, bias, residual=0):
        return stock.layer_norm(x * keep * keep_scale(rate) + residual, (32,), weight, bias, 0.1)

    agree(fused, plain, (2, 5, 32), (32,), (32,), *[(2, 5, 32)] * with_residual)


def test_unpad_and_pad(agree, batch, device):
    hidden, mask, _ = batch(device)
    rows, packing = functional.unpad(hidden, mask)
    assert torch.equal(rows, hidden[mask == 1]) and packing.offsets.tolist() == [0, 7, 12, 12, 15]
    agree(
        lambda x: functional.pad(functional.unpad(x, mask)[0][:, :8] * 2, packing),
        lambda x: x[..., :8] * 2 * mask.cpu()[..., None],
        hidden.shape,
    )
    with pytest.raises(ValueError, match=r"expected \[15, features\]"):
        functional.pad(rows[1:], packing)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, at: functional.attention_qkv(x, at), r"expected \[tokens, 3, heads, size\]"),
        (lambda x, at: functional.attention(x, x, x), r"expected \[batch, length, heads, size\]"),
        (lambda x, at: functional.attention(x, x, x[1:], at), "the value is"),
        (lambda x, at: functional.attention(x, x[1:], x[1:], at), "the key"),
        (lambda x, at: functional.attention(x, x, x, at, mask=at[None] > 0), "added to the scores"),
        (lambda x, at: functional.attention(*[x[None]] * 3, mask=torch.zeros(1, 7)), "6 queries and 6 keys"),
        (lambda x, at: functional.attention(x, x, x, [0, 6]), "expected a torch.Tensor"),
        (lambda x, at: functional.attention(x, x, x, at, dropout=1.5), "between 0 and 1"),
        (lambda x, at: functional.linear(x, x[0].T), "the weight has shape"),
        (lambda x, at: functional.linear(x, x[0], activation="gelu"), "unknown activation"),
        (lambda x, at: functional.dropout_add_layer_norm(x, x[:1], x[0, 0], x[0, 0]), "the residual"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.randn(6, 2, 32), torch.tensor([0, 6]))
