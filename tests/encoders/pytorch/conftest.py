import pytest

from bert_parity.kernels.core import dropout

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return request.param


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return "cuda"


@pytest.fixture
def build(make_config):
    """An encoder whose biases and norms are not trivial."""
    from bert_parity.encoders.pytorch import BertEncoder

    def make(dropout=0.0, **changes):
        encoder = BertEncoder(make_config(dropout, **changes))
        with torch.no_grad():
            for parameter in encoder.parameters():
                if parameter.ndim == 1:
                    parameter += 0.2 * torch.randn_like(parameter)
        return encoder

    return make


@pytest.fixture
def batch(arrays):
    return lambda device="cpu": tuple(torch.from_numpy(array).to(device, copy=True) for array in arrays)


@pytest.fixture
def step():
    """One forward and backward pass: the last output, the input's gradient and every parameter's."""

    def run(model, hidden, mask, gradient, **options):
        hidden = hidden.detach().requires_grad_()
        output = model(hidden, mask, False, **options)[-1]
        return [
            output,
            *torch.autograd.grad(output, [hidden, *model.parameters()], gradient.to(output.dtype)),
        ]

    return run


@pytest.fixture
def same():
    def check(actual, expected):
        assert len(actual) == len(expected) > 0
        for index, (first, second) in enumerate(zip(actual, expected, strict=True)):
            assert first.dtype == second.dtype and torch.equal(first, second), index
        assert expected[0].any()

    return check


def plain_layer(weights, x, visible, heads, drop, approximate):
    """One sequence through one layer, as in the paper."""
    w_qkv, b_qkv, w_out, b_out, gain, bias, w_in, b_in, w_ffn, b_ffn, last_gain, last_bias = weights
    query, key, value = F.linear(x, w_qkv, b_qkv).unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
    scores = query @ key.mT / query.shape[-1] ** 0.5 + visible
    context = (drop(scores.softmax(-1), "attention") @ value).transpose(0, 1).flatten(1)
    x = F.layer_norm(
        x + drop(F.linear(context, w_out, b_out), "attention_output"), gain.shape, gain, bias, 1e-12
    )
    wide = F.gelu(F.linear(x, w_in, b_in), approximate=approximate)
    summed = x + drop(F.linear(wide, w_ffn, b_ffn), "ffn_output")
    return F.layer_norm(summed, gain.shape, last_gain, last_bias, 1e-12)


@pytest.fixture
def reference():
    """What `step` gives, in float64, for an encoder without flags. `rows` says which rows are computed."""

    def run(encoder, hidden, rows, gradient, key=None, additive=None, approximate="tanh"):
        leaves = [x.detach().cpu().double().requires_grad_() for x in (hidden, *encoder.parameters())]
        rate, output = encoder.config.hidden_dropout_prob, torch.zeros_like(leaves[0])
        for sequence, kept in enumerate(rows.cpu().bool()):
            x = leaves[0][sequence, kept]
            visible = 0 if additive is None else additive.cpu().double()[sequence, kept]
            for layer in range(len(encoder.layer) if len(x) else 0):

                def drop(values, name, layer=layer, sequence=sequence):
                    if key is None:
                        return values
                    keep = dropout.attention_keep if name == "attention" else dropout.hidden_keep
                    bits = keep(key, dropout.site(layer, name), rate, sequence, *values.shape)
                    return values * torch.from_numpy(bits) * dropout.keep_scale(rate)

                weights = leaves[1 + 12 * layer : 13 + 12 * layer]
                x = plain_layer(weights, x, visible, encoder.config.num_attention_heads, drop, approximate)
            output[sequence, kept] = x
        return [output, *torch.autograd.grad(output, leaves, gradient.cpu().double())]

    return run
