"""Layers that are not BERT's give the same bits in PyTorch, in a dynamic graph and in a static one."""

import paddle
import pytest

from bert_parity.encoders.paddle import health
from bert_parity.encoders.paddle.memory import to_numpy
from bert_parity.encoders.paddle.program import EncoderProgram

pytestmark = pytest.mark.paddle


def in_a_program(encoder, arrays):
    program = EncoderProgram(encoder.config, "float32", training=True, dropout_key=3)
    for name, parameter in encoder.named_parameters():
        program.set_parameter(name, to_numpy(parameter))
    outcome = program.run(*arrays)
    return [outcome.output, outcome.input_gradient, *outcome.gradients.values()]


def test_static_and_dynamic(build, family, arrays, step, same, device):
    encoder = build(0.25, **family)
    if health.kernel_problem() and family["model_type"] in ("albert", "mpnet"):
        with pytest.raises(RuntimeError, match="shared parameter"):
            step(encoder, *arrays)
    else:
        same(in_a_program(encoder, arrays), step(encoder, *arrays, dropout_key=3))


def test_to_static(build, family, arrays, step, same):
    encoder = build(**family)
    expected = step(encoder, *arrays)
    same(step(paddle.jit.to_static(encoder, full_graph=True), *arrays), expected)


def test_pytorch(build, family, arrays, same, device):
    torch = pytest.importorskip("torch")
    from bert_parity.encoders.pytorch import BertEncoder

    ours = build(0.25, **family)
    theirs = BertEncoder(ours.config)
    transposed = [name.endswith(("dense.weight", "gate_up.weight")) for name, _ in ours.named_parameters()]
    for target, source, flips in zip(theirs.parameters(), ours.parameters(), transposed, strict=True):
        target.data = torch.from_numpy(to_numpy(source).T.copy() if flips else to_numpy(source))
    hidden, mask, gradient = map(torch.from_numpy, arrays)
    output = theirs(hidden.requires_grad_(), mask, False, dropout_key=3)[-1]
    output.backward(gradient)
    gradients = [
        x.grad.T if flips else x.grad for x, flips in zip(theirs.parameters(), transposed, strict=True)
    ]
    same([x.detach().numpy() for x in (output, hidden.grad, *gradients)], in_a_program(ours, arrays))
