"""peft's LoRA adapters on the fused layers."""

import copy

import pytest
import torch

from bert_parity.encoders.pytorch import fuse_hugging_face
from bert_parity.kernels import ops

peft = pytest.importorskip("peft")


def adapted(model, **options):
    torch.manual_seed(2)
    settings = {"task_type": "SEQ_CLS", "r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


@pytest.fixture
def lora_twins(twins):
    return lambda **options: [
        adapted(model, **options)
        for model in twins(
            head="ForSequenceClassification", hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
    ]


@pytest.fixture
def agree(ids, mask, close, same_gradients, rows_fused):
    """Compares logits and gradients, and says whether the layers ran fused on the real tokens."""

    def check(stock, fused, **arguments):
        logits = []
        with rows_fused() as rows:
            for model in (fused, stock):
                model.zero_grad()
                output = model(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2, **arguments)
                if output.loss.requires_grad:
                    output.loss.backward()
                logits.append(output.logits)
        close(*logits)
        same_gradients(fused, stock)
        return rows == [14, 14]

    return check


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"target_modules": "all-linear", "r": 8, "use_rslora": True, "bias": "all"}, True),
        ({"target_modules": ["key", "word_embeddings"], "rank_pattern": {"key": 3}}, True),
        ({"layers_to_transform": 1}, True),
        ({"use_dora": True}, False),
        ({"lora_bias": True}, False),
    ],
)
def test_stock_s_logits_and_gradients(lora_twins, agree, notices, options, fused):
    assert agree(*lora_twins(**options)) == fused
    assert bool(notices()) != fused


def value_of(model):
    return model.base_model.bert.encoder.layer[0].attention.self.value


def second_adapter(model):
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["value", "key"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    model.eval()


# Each with whether the layers stay fused.
CHANGES = {
    "merged": (lambda model: model.merge_adapter(), True),
    "disabled": (lambda model: model.disable_adapter_layers(), True),
    "scaled": (lambda model: value_of(model).scale_layer(3), True),
    "two at once": (second_adapter, True),
    "deleted": (lambda model: value_of(model).delete_adapter("default"), True),
    "frozen half": (lambda model: value_of(model).lora_A.requires_grad_(False), True),
    "hook": (lambda model: value_of(model).lora_B.default.register_forward_hook(lambda m, x, y: -y), False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call(lora_twins, agree, name):
    models, (change, stays_fused) = lora_twins(task_type=None), CHANGES[name]
    assert agree(*models)
    for model in models:
        torch.manual_seed(1)
        change(model)
    assert agree(*models) == stays_fused


def test_a_batch_that_mixes_adapters(lora_twins, agree):
    assert not agree(*lora_twins(task_type=None), adapter_names=["default", "__base__", "default"])


def test_dropout_is_fresh_and_backward_repeats_it(lora_twins, ids, mask):
    _, model = lora_twins(target_modules="all-linear", lora_dropout=0.5)
    trained = [x for x in model.train().parameters() if x.requires_grad]

    def loss(seed):
        torch.manual_seed(seed)
        return model(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss

    assert loss(0) == loss(0) != loss(1)
    gradients = torch.autograd.grad(loss(0), trained)
    slope, ends = torch.cat([x.flatten() for x in gradients]).norm(), []
    with torch.no_grad():
        for move in (1e-3, -2e-3):
            for x, gradient in zip(trained, gradients, strict=True):
                x += move * gradient / slope
            ends.append(loss(0))
    assert float(ends[0] - ends[1]) / 2e-3 == pytest.approx(float(slope), rel=2e-3)


def test_float32_adapters_keep_small_gradients_in_a_float16_model(stock_model, ids, mask, close):
    stock = adapted(stock_model(head="ForSequenceClassification").half())
    with torch.no_grad():
        value_of(stock).lora_B.default.weight.mul_(1e-6)
    found = []
    for model in (fuse_hugging_face(copy.deepcopy(stock)), stock):
        model(input_ids=ids, attention_mask=mask).logits.sum().backward()
        found.append(1e6 * value_of(model).lora_A.default.weight.grad)
    close(*found, "float16")


@pytest.mark.parametrize("bias", ["none", "all"])
def test_frozen_weights_cost_no_gradient_product(lora_twins, ids, mask, monkeypatch, bias):
    widths, run = [], ops.linear_weight_gradients

    def counted(ctx, *layers):
        widths.extend(min(layer.x.shape[1], layer.d_out.shape[1]) for layer in layers)
        return run(ctx, *layers)

    monkeypatch.setattr(ops, "linear_weight_gradients", counted)
    lora_twins(bias=bias)[1](input_ids=ids, attention_mask=mask).logits.sum().backward()
    assert 0 < max(widths) <= 8


def test_compiled(lora_twins, ids, mask, close, same_gradients):
    stock, fused = lora_twins()
    logits = [
        model(input_ids=ids, attention_mask=mask).logits
        for model in (torch.compile(fused, backend="aot_eager"), stock)
    ]
    close(*logits)
    sum(logits).square().sum().backward()
    same_gradients(fused, stock)
