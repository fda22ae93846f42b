import json

import pytest
import torch

from bert_parity.encoders.layer.packing import Cast, IndexMask, Pad, Plan, Unpad
from bert_parity.encoders.layer.stack import EncoderLayer
from bert_parity.encoders.ops.primitives import Attention, DropoutAddNorm, Linear
from bert_parity.encoders.pytorch import custom_ops, functional
from bert_parity.encoders.pytorch.bridge import BRIDGE


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_batch_shape(build, batch, step, close, device):
    encoder, (hidden, mask, gradient) = build(0.25).to(device), batch(device)
    compiled = torch.compile(encoder, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, length, stance in ((4, 7, "default"), (3, 5, "fail_on_recompile")):
        tensors = [tensor[:count, :length].clone() for tensor in (hidden, mask, gradient)]
        with torch.compiler.set_stance(stance):
            found = step(compiled, *tensors, dropout_key=torch.tensor([9], device=device))
        for actual, expected in zip(found, step(encoder, *tensors, dropout_key=9), strict=True):
            close(actual, expected)


def test_compiled_training_under_autocast_draws_fresh_dropout(build, batch, step, close, device):
    encoder, (hidden, mask, gradient) = build(0.25, unpad=False).to(device), batch(device)
    mask = (1 - mask) * -10000.0
    compiled = torch.compile(encoder, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    with torch.autocast(device, torch.bfloat16):
        assert not torch.equal(
            step(compiled, hidden, mask, gradient)[0], step(compiled, hidden, mask, gradient)[0]
        )
        found, expected = (
            step(model, hidden, mask, gradient, dropout_key=9) for model in (compiled, encoder)
        )
    close(found[0], expected[0])
    close(found[2], expected[2])


def test_a_compiled_graph_still_refuses_an_ambiguous_mask(build, batch):
    hidden, mask, _ = batch()
    with torch.no_grad(), pytest.raises(ValueError, match="ambiguous"):
        torch.compile(build(), fullgraph=True, backend="eager")(hidden, mask * 0.0)


def test_a_program_exported_without_gradients_still_trains(build, batch, step, close):
    encoder, (hidden, mask, gradient) = build(), batch()
    with torch.no_grad():
        exported = torch.export.export(encoder, (hidden, mask, False)).module()
    found, expected = step(exported, hidden, mask, gradient), step(encoder, hidden, mask, gradient)
    close(found[0], expected[0])
    close(found[1], expected[1])


def test_the_functional_ops_compile(batch, close):
    def model(hidden, mask, weight):
        x, packing = functional.unpad(hidden, mask)
        qkv = functional.linear(x, weight, activation="swish").unflatten(1, (3, 2, 32))
        y = functional.attention_qkv(qkv, packing.offsets, dropout=0.25, dropout_key=1).flatten(1)
        y = functional.dropout_add_layer_norm(y, x, weight[0], weight[1], offsets=packing.offsets)
        return functional.pad(y, packing)

    (hidden, mask, gradient), weight = batch(), (torch.randn(192, 64) / 8).requires_grad_()
    found, expected = torch.compile(model, fullgraph=True, backend="aot_eager"), model
    found, expected = found(hidden, mask, weight), expected(hidden, mask, weight)
    close(found, expected)
    close(*(torch.autograd.grad(output, weight, gradient)[0] for output in (found, expected)))


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def layer_case(recompute):
    x = floats(2, 3, 8)
    shapes = [(24, 8), (24,), (8, 8), (8,), (8,), (8,), (12, 8), (12,), (8, 12), (8,), (8,), (8,)]
    inputs = [x, BRIDGE.apply(Plan(), (x, None))[0], None, *(floats(*shape) for shape in shapes)]
    return EncoderLayer(0, 2, "relu", 1e-12, 0.25, 0.25, False, "float32", recompute), inputs


def indices():
    return BRIDGE.apply(IndexMask(True), (torch.tensor([[1, 1, 0], [1, 0, 0]]), None))[1:3]


CASES = {
    "layer": lambda: layer_case(False),
    "recomputed layer": lambda: layer_case(True),
    "index": lambda: (IndexMask(True), [torch.tensor([[1, 1, 0], [1, 0, 0]]), None]),
    "plan": lambda: (Plan(), [torch.ones(5, 8), torch.tensor([0, 2, 4])]),
    "unpad": lambda: (Unpad(None), [floats(2, 3, 8), *indices()]),
    "pad": lambda: (Pad(None), [floats(6, 8), *indices()]),
    "cast": lambda: (Cast("bfloat16"), [floats(6, 8)]),
    "linear": lambda: (Linear("float32", "swish"), [floats(2, 3, 8), floats(4, 8), None]),
    "norm": lambda: (
        DropoutAddNorm("float32", 1e-5),
        [floats(6, 8), floats(6, 8), floats(8), floats(8), None],
    ),
    "attention": lambda: (
        Attention("float32", None, 0.25),
        [floats(2, 3, 2, 4), floats(2, 5, 2, 2, 4), None, None, None, torch.randn(2, 5)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_forward_op_passes_opcheck(case):
    operation, inputs = CASES[case]()
    tensors, present = [x for x in inputs if x is not None], [x is not None for x in inputs]
    arguments = (
        tensors,
        torch.tensor([5]),
        custom_ops.describe(operation),
        present,
        operation.differentiable > 0,
    )
    assert set(torch.library.opcheck(custom_ops.forward, arguments).values()) == {"SUCCESS"}


def test_the_backward_op_passes_opcheck():
    operation, inputs = layer_case(False)
    tensors, present = [x.detach() for x in inputs if x is not None], [x is not None for x in inputs]
    key, description = torch.tensor([5]), custom_ops.describe(operation)
    output, *saved = custom_ops.forward(tensors, key, description, present, True)
    wanted = [("float32", x.ndim) if x is not None and x.requires_grad else None for x in inputs]
    sizes = [size for x, entry in zip(inputs, wanted, strict=True) if entry for size in x.shape]
    arguments = (
        [torch.randn_like(output)],
        tensors,
        saved,
        key,
        description,
        present,
        json.dumps(wanted),
        sizes,
    )
    assert set(torch.library.opcheck(custom_ops.backward, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [(0,), (2,), (0, 1, 2)])
def test_layers_compiled_one_by_one(build, batch, step, close, compiled):
    encoder, tensors = build(num_hidden_layers=3), batch()
    expected = step(encoder, *tensors)
    torch.compiler.reset()
    for index in compiled:
        encoder.layer[index].compile(fullgraph=True, backend="aot_eager")
    for actual, wanted in zip(step(encoder, *tensors), expected, strict=True):
        close(actual, wanted)
