"""Whatever is changed in a model, before or after fusing, the result is stock's."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from transformers.models.bert import modeling_bert

from bert_parity.encoders.pytorch import fuse_hugging_face


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x.roll(1, dims=1)  # this reads padded rows too


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return 2 * function(*args)


def subclass_block(layer):
    class HalfResidual(type(layer.output)):
        def forward(self, hidden, residual):
            return super().forward(hidden, residual / 2)

    layer.output.__class__ = HalfResidual


def subclass_layer(layer):
    class NoFeedForward(type(layer)):
        def feed_forward_chunk(self, x):
            return x

    layer.__class__ = NoFeedForward


def hook_in_a_new_table(layer):
    layer.output._forward_hooks = type(layer.output._forward_hooks)()
    layer.output.register_forward_hook(lambda module, args, y: y / 2)


def edit_first_row(layer, args, y):
    y[:, 0] = 0


def set_at(path, value):
    parent, _, name = path.rpartition(".")
    return lambda layer: setattr(layer.get_submodule(parent), name, value() if callable(value) else value)


def weight_subclass(layer):
    layer.output.dense.weight = nn.Parameter(layer.output.dense.weight.detach().as_subclass(Doubled))


# Each is made to the second layer. The kernels cannot run it afterwards.
UNFUSABLE = {
    "linear subclass": set_at("attention.self.value", lambda: Shifted(64, 64)),
    "block subclass": subclass_block,
    "layer subclass": subclass_layer,
    "other activation": set_at("intermediate.intermediate_act_fn", nn.Mish),
    "activation's function": set_at("intermediate.intermediate_act_fn.act", lambda: torch.tanh),
    "other norm": set_at("output.LayerNorm", lambda: nn.RMSNorm(64)),
    "no bias for one of three": set_at("attention.self.value.bias", None),
    "one eps": set_at("output.LayerNorm.eps", 0.5),
    "scaling": set_at("attention.self.scaling", 1.0),
    "cross-attention": set_at("attention.is_cross_attention", True),
    "own forward": set_at("output.dropout.forward", lambda: torch.tanh),
    "own method": set_at("feed_forward_chunk", lambda: lambda x: x / 2),
    "forward hook": lambda layer: layer.intermediate.register_forward_hook(lambda m, args, y: y * 0),
    "pre-hook": lambda layer: layer.output.dense.register_forward_pre_hook(lambda m, args: args[0] * 2),
    "backward hook": lambda layer: layer.intermediate.register_full_backward_hook(lambda m, d, _: (-d[0],)),
    "hook in a new table": hook_in_a_new_table,
    "pruning": lambda layer: prune.l1_unstructured(layer.intermediate.dense, "weight", 0.5),
    "parametrization": lambda layer: parametrize.register_parametrization(
        layer.output.dense, "weight", nn.Tanh()
    ),
    "tensor subclass": weight_subclass,
}
# The kernels can run the layer, but its hooks need stock's tensors.
UNPACKABLE = {
    "edit in place": lambda layer: layer.register_forward_hook(edit_first_row),
    "new output": lambda layer: layer.register_forward_hook(lambda m, args, y: y + y.mean(1, keepdim=True)),
    "three indices": lambda layer: layer.register_forward_hook(lambda m, args, y: y + y[:, :1, :]),
    "new input": lambda layer: layer.register_forward_pre_hook(lambda m, args: (args[0].flip(0), *args[1:])),
    "new mask": lambda layer: layer.register_forward_pre_hook(lambda m, args: (args[0], None, *args[2:])),
    "gradient": lambda layer: layer.register_full_backward_pre_hook(lambda m, d: (d[0].flip(0),)),
}
FOLLOWED = {
    "relu": set_at("intermediate.intermediate_act_fn", nn.ReLU),
    "tanh gelu": set_at("intermediate.intermediate_act_fn", lambda: nn.GELU("tanh")),
    "both eps": lambda layer: [set_at(f"{at}output.LayerNorm.eps", 0.5)(layer) for at in ("", "attention.")],
    "new linear": set_at("output.dense", lambda: nn.Linear(96, 64)),
    "new weight": set_at("output.dense.weight", lambda: nn.Parameter(torch.randn(64, 96))),
}


@pytest.fixture
def agree(ids, mask, close, same_gradients, rows_fused):
    """Compares real rows and gradients, and gives the rows that each fused layer computed."""

    def check(stock, fused, **arguments):
        upstream, real = torch.randn(3, 7, 64) * mask[..., None], mask == 1
        stock.zero_grad(), fused.zero_grad()
        expected = stock(ids, mask, **arguments).last_hidden_state
        with rows_fused() as rows:
            found = fused(ids, mask, **arguments).last_hidden_state
        close(found[real], expected[real])
        assert not found[~real].any()
        expected.backward(upstream), found.backward(upstream)
        same_gradients(fused, stock)
        return rows

    return check


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", [*UNFUSABLE, *UNPACKABLE, *FOLLOWED])
def test_a_changed_layer(stock_model, agree, notices, name, when):
    stock = stock_model()
    fused = copy.deepcopy(stock)
    if when == "after":
        assert agree(stock, fuse_hugging_face(fused)) == [14, 14]
    for model in (stock, fused):
        torch.manual_seed(1)
        (UNFUSABLE | UNPACKABLE | FOLLOWED)[name](model.encoder.layer[1])
    if when == "before":
        fuse_hugging_face(fused)
    agree(stock, fused)
    assert agree(stock, fused) == (
        [21] if name in UNFUSABLE else [21, 21] if name in UNPACKABLE else [14, 14]
    )
    assert len([text for text in notices() if "stock's modules" in text]) == (name not in FOLLOWED)


def test_the_notice_names_the_module_and_removing_the_cause_restores_packing(twins, agree, notices):
    stock, fused = twins()
    seen = []
    with fused.encoder.layer[1].output.dense.register_forward_hook(lambda m, args, y: seen.append(y.shape)):
        assert agree(stock, fused) == [21] and seen == [(3, 7, 64)]
    assert agree(stock, fused) == [14, 14]
    assert len(notices()) == 1 and "encoder.layer.1.output.dense has a hook" in notices()[0]


def test_a_hook_that_watches_a_layer_sees_packed_rows_once_a_call(twins, agree):
    stock, fused = twins()
    seen = []
    fused.encoder.layer[0].register_forward_pre_hook(lambda m, args: seen.append(args[0].shape))
    fused.encoder.layer[0].register_forward_hook(lambda m, args, y: seen.append(y.shape))
    assert agree(stock, fused) == [14, 14] and seen == [(14, 64)] * 2


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_bert.BertSelfOutput, "forward"),
        (modeling_bert.BertLayer, "forward"),
        (modeling_bert.BertLayer, "feed_forward_chunk"),
        (nn.LayerNorm, "forward"),
        (nn.functional, "linear"),
        (nn.functional, "scaled_dot_product_attention"),
    ],
)
def test_patched_code(twins, agree, monkeypatch, owner, name):
    stock, fused = twins()
    agree(stock, fused)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, halved(getattr(owner, name)))
        assert agree(stock, fused) == []
    assert agree(stock, fused) == [14, 14]


def test_another_attention_function(twins, agree, monkeypatch):
    stock, fused = twins()
    agree(stock, fused)
    registry = modeling_bert.ALL_ATTENTION_FUNCTIONS._local_mapping
    monkeypatch.setitem(
        registry, "sdpa", lambda module, q, k, v, *_, **__: ((q + k + v).transpose(1, 2), None)
    )
    assert agree(stock, fused) == []


def test_a_global_hook(twins, agree):
    def halve(module, args, y):
        return y / 2 if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(halve):
        assert agree(*twins()) == []


def test_layers_that_are_removed_or_repeated(twins, agree):
    stock, fused = twins(num_hidden_layers=3)
    for change in (
        lambda layers: layers.pop(0),
        lambda layers: layers.append(layers[0]),
        lambda layers: layers.pop(1),
    ):
        agree(stock, fused)
        change(stock.encoder.layer), change(fused.encoder.layer)
        assert agree(stock, fused) == [14] * len(stock.encoder.layer)


def test_hooks_around_the_encoder(twins, agree):
    def hide_second_key(encoder, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] & (torch.arange(7) != 1)}

    def add_mean(encoder, args, output):
        output.last_hidden_state = output.last_hidden_state + output.last_hidden_state.mean(1, keepdim=True)

    for register in (
        lambda encoder: encoder.register_forward_pre_hook(hide_second_key, with_kwargs=True),
        lambda encoder: encoder.register_forward_hook(add_mean),
    ):
        stock, fused = twins()
        register(stock.encoder), register(fused.encoder)
        assert agree(stock, fused) == [21, 21]


def test_causal_attention_and_unknown_arguments(twins, ids, close, agree, notices):
    stock, fused = twins()
    plain = fused(ids)[0]
    close(fused(ids, is_causal=True)[0], stock(ids, is_causal=True)[0])
    assert agree(stock, fused, position_bias=torch.randn(1, 2, 7, 7)) == []
    assert "position_bias" in notices()[-1]
    stock.config.is_causal = fused.config.is_causal = True
    close(fused(ids)[0], stock(ids)[0])
    assert not torch.allclose(fused(ids)[0], plain, atol=0.01)


def test_a_mask_that_is_learned(twins, ids, close):
    biases = [torch.ones(1, 2, 7, 7).tril().requires_grad_() for _ in range(2)]
    for model, bias in zip(twins(), biases, strict=True):
        model(ids, bias).pooler_output.sum().backward()
    close(*(bias.grad for bias in biases))


@pytest.mark.parametrize(
    "paths", [["attention.self"], ["output.dropout"], ["output.dropout", "attention.output"]]
)
def test_dropout_follows_each_module_s_own_flag(twins, ids, mask, paths):
    fused = twins()[1]
    assert torch.equal(fused(ids, mask)[0], fused(ids, mask)[0])
    for path in paths:
        fused.encoder.layer[0].get_submodule(path).train()
    assert not torch.equal(fused(ids, mask)[0], fused(ids, mask)[0])
    for module in fused.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    assert torch.equal(fused(ids, mask)[0], fused(ids, mask)[0])


def test_forward_mode_and_float64(twins, ids, close):
    tangents = []
    for model in twins(attn_implementation="eager"):
        x = model.embeddings.word_embeddings(ids).detach()
        with forward_ad.dual_level():
            tangents.append(
                forward_ad.unpack_dual(model(inputs_embeds=forward_ad.make_dual(x, x.flip(0)))[0]).tangent
            )
    close(*tangents)
    assert torch.equal(*(model.double()(ids)[0] for model in twins()))


def test_a_compiled_model_follows_a_change(twins, ids, mask, close):
    stock, fused = twins(num_hidden_layers=1)
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    with torch.no_grad():
        close(compiled(ids, mask).pooler_output, stock(ids, mask).pooler_output)
        for model in (stock, fused):
            model.encoder.layer[0].intermediate.intermediate_act_fn = nn.Mish()
        close(compiled(ids, mask).pooler_output, stock(ids, mask).pooler_output)
